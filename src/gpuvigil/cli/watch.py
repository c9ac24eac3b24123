"""`gpuvigil watch`."""

import click
from click import option

from gpuvigil.app.watch_process import run_watch
from gpuvigil.cli.command import Command
from gpuvigil.cli.options.fleet import fleet_options, ledger_options, restart_options
from gpuvigil.cli.options.remediation import remediation_options
from gpuvigil.cli.options.shared import quarantine_percent_option
from gpuvigil.cli.options.value_types import FILE, PERCENT, Address, Duration, Size
from gpuvigil.config.fleet import Config


@click.command(
    cls=Command,
    settings=Config,
    short_help="Check all the time. If asked, repair, quarantine and remediate.",
    epilog="Every option has a variable, such as GPUVIGIL_WATCH_INTERVAL.",
)
@option("--repair", is_flag=True, help="Restart hostengines and exporters where that helps.")
@option("--quarantine", is_flag=True, help="Keep new work off broken GPUs.")
@option(
    "--remediate",
    is_flag=True,
    help="Drain a quarantined node, reset its GPU or reboot it, test it, and return it to service.",
)
@option(
    "--hold",
    type=Duration(allow_zero=True),
    help="How long a recovered GPU must stay healthy before its quarantine ends.",
)
@quarantine_percent_option
@option(
    "--quarantine-command",
    metavar="COMMAND",
    help="For plain hosts: your command that keeps work off a host. It runs with no shell. "
    "{node}, {host} and {reason} are filled in.",
)
@option("--release-command", metavar="COMMAND", help="Your command that undoes that.")
@option(
    "--notify",
    metavar="URL",
    multiple=True,
    help="Send findings, actions and refusals to this webhook or Apprise URL. Repeatable. Other "
    "users can see it in `ps`, so prefer --notify-file or the variable.",
)
@option("--notify-file", type=FILE, help="A file with one such URL on each line.")
@option(
    "--runbook-url",
    metavar="URL",
    help="The address of the runbook that alerts link to.  [default: this watch's /runbook]",
)
@option("--interval", type=Duration(), help="The time between sweeps.")
@option("--listen", type=Address(), help="The address for the pages, /metrics and /healthz.")
@option(
    "--history-token-file",
    type=FILE,
    help="A token with which clients other than localhost see workloads and serial numbers.",
)
@option(
    "--memory-ceiling",
    type=Size(),
    help="The memory that a leaking exporter must not reach.  [default: its container's limit]",
)
@option(
    "--max-concurrent-percent",
    type=PERCENT,
    help="The share of nodes that may be in repair at a time, rounded up.",
)
@option("--max-attempts", type=click.IntRange(1), help="The most repairs of one node in a day.")
@option("--max-per-hour", type=click.IntRange(1), help="The most repairs in the fleet in an hour.")
@option(
    "--outage-percent",
    type=PERCENT,
    help="If this share of nodes is failing, repair one, and go on only if that helps.",
)
@option("--lease-duration", type=Duration(), help="The time until a dead leader is replaced.")
@restart_options
@remediation_options
@ledger_options
@fleet_options
def watch(config: Config) -> None:
    """Check every GPU all the time, and publish the result.

    Only --repair, --quarantine and --remediate change a node. Each event is one line of JSON on
    standard output. A TARGET is the same as for `gpuvigil audit`.
    """
    if config.remediation.enabled and not config.quarantine.enabled:
        raise click.UsageError("--remediate needs --quarantine")
    run_watch(config)
