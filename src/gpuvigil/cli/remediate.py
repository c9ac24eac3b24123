"""`gpuvigil remediate`."""

import time

import click

from gpuvigil.app.remediate import run_remediate
from gpuvigil.cli.command import Command, say, warn
from gpuvigil.cli.options.fleet import ledger_options, scrape_options, targets_argument
from gpuvigil.cli.options.remediation import remediation_options
from gpuvigil.config.fleet import Config
from gpuvigil.core.model.remediation import Step


@click.command(
    cls=Command, settings=Config, short_help="Take one quarantined node back to service, now."
)
@click.argument("name", metavar="NODE")
@targets_argument
@remediation_options
@ledger_options
@scrape_options
def remediate(config: Config, name: str) -> None:
    """Drain NODE, reset its GPU or reboot it, and test it. The watch then ends its quarantine.

    It ignores the budgets and the time windows. It does not change a node that is hands-off, in
    maintenance or in the control plane. For a plain host, also give the TARGET that its watch has.

    Exits 0 if the remediation is done, else 1.
    """
    ended = run_remediate(config, name, lambda text: warn(f"{time.strftime('%H:%M:%S')} {text}"))
    if ended:
        say(f"{name}: {ended.step}: {ended.wait.detail}")
    else:
        say(f"{name}: interrupted. It stays out of service. To go on, run this command again.")
    click.get_current_context().exit(not (ended and ended.step is Step.DONE))
