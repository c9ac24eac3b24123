"""The options that `watch --remediate` and `remediate` share."""

from click import option

from gpuvigil.cli.options.shared import several
from gpuvigil.cli.options.value_types import Duration

remediation_options = several(
    option(
        "--reset-command",
        metavar="COMMAND",
        help="Your command that resets one GPU. It is tried before a reboot, where a reset can "
        "help. It runs with no shell. {node}, {host} and {gpu}, the UUID, are filled in.",
    ),
    option(
        "--reboot-command",
        metavar="COMMAND",
        help="Your command that reboots a node.  [default: a Job, or `scontrol reboot`]",
    ),
    option(
        "--test-command",
        metavar="COMMAND",
        help="Your command that exits 0 if a node may get work again.  [default: `gpuvigil test` "
        "in a Job; outside Kubernetes, the agent's checks]",
    ),
    option(
        "--drain-command",
        metavar="COMMAND",
        help="For plain hosts: your command that exits 0 when a host has no work. It is repeated.",
    ),
    option("--drain-timeout", type=Duration(), help="After this, a person is asked."),
    option("--reset-timeout", type=Duration(), help="After this, the node is rebooted."),
    option("--reboot-timeout", type=Duration(), help="For the reboot, and again for the test."),
)
