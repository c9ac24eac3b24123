"""Options that commands of different kinds share."""

from collections.abc import Callable
from typing import Any

import click

from gpuvigil.cli.options.value_types import EXISTING_FOLDER, FILE, FOLDER, PERCENT, Duration
from gpuvigil.core.model.policy import DEFAULT_QUARANTINE

Decorator = Callable[[Any], Any]


def several(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def access_options(server: str, prefix: str = "--") -> Decorator:
    """Return the options of an AccessConfig."""
    return several(
        click.option(f"{prefix}ca-file", type=FILE, help=f"Verify {server} with this CA."),
        click.option(f"{prefix}client-cert", type=FILE, help="Send this client certificate."),
        click.option(f"{prefix}client-key", type=FILE, help="Its key, if in another file."),
        click.option(f"{prefix}tls-server-name", metavar="NAME", help="The name to verify."),
        click.option(f"{prefix}insecure", is_flag=True, help="Do not verify certificates."),
        click.option(f"{prefix}username", metavar="NAME", help=f"Basic auth for {server}."),
        click.option(f"{prefix}password-file", type=FILE, help="The password of that user."),
        click.option(f"{prefix}bearer-token-file", type=FILE, help=f"A token for {server}."),
    )


host_root_option = click.option(
    "--host-root", type=EXISTING_FOLDER, help="The folder that has this host's proc and sys."
)
driver_root_option = click.option(
    "--driver-root",
    type=FOLDER,
    help="The driver's root folder, or the folder that has libnvidia-ml.so.1.",
)
key_file_option = click.option(
    "--key-file", type=FILE, help="A shared key that signs the agents' reports."
)
state_dir_option = click.option(
    "--state-dir",
    type=FOLDER,
    help="The folder for this host's state.  "
    "[default: /var/lib/gpuvigil for root, else ~/.local/state/gpuvigil]",
)
policy_option = click.option(
    "--policy", type=FILE, help="The policy file. An option that is given wins over it."
)
quarantine_percent_option = click.option(
    "--max-quarantine-percent",
    type=PERCENT,
    help="The share of GPU nodes that may be in quarantine at a time. One node always may be.  "
    f"[default: the policy's, else {DEFAULT_QUARANTINE.amount:g}]",
)
xid_options = several(
    policy_option,
    click.option("--fatal-xids", multiple=True, metavar="CODES", help="Treat these as fatal."),
    click.option(
        "--harmless-xids",
        "--additional-xids-to-ignore",
        "harmless_xids",
        multiple=True,
        metavar="CODES",
        help="Treat these as harmless, and also those in ADDITIONAL_XIDS_TO_IGNORE.",
    ),
    click.option(
        "--strict-xids",
        is_flag=True,
        help="Treat all but 13, 31, 43, 45, 68 and 109 as fatal, like NVIDIA's DRA driver.",
    ),
)
check_options = several(
    click.option(
        "--link-grace",
        type=Duration(allow_zero=True),
        help="How long NVLinks, the fabric and network ports may take to come up after a boot, a "
        "driver load or a reset.",
    ),
    click.option("--error-window", type=Duration(), help="How long a check counts new errors."),
)
