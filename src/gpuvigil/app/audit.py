"""Runs `gpuvigil audit`."""

from datetime import UTC, datetime

import click

from gpuvigil.app.fleet import open_fleet
from gpuvigil.app.signals import until_interrupted
from gpuvigil.config.fleet import Config
from gpuvigil.core.monitoring.report import Report
from gpuvigil.fleet.audit import Audit
from gpuvigil.report.terminal import with_progress


async def run_audit(config: Config) -> Report:
    async with open_fleet(config) as (backend, query_coverage):
        return await run_with_progress(Audit(backend.platform, config, query_coverage))


async def run_with_progress(audit: Audit) -> Report:
    """Run the audit and show its progress. After Ctrl-C, return what is known so far."""
    if not await until_interrupted(with_progress(audit.run(), audit.progress)):
        click.echo("Interrupted: this is what is known so far.", err=True)
    return audit.report(datetime.now(UTC))
