"""`gpuvigil agent`."""

from pathlib import Path

import click
from click import option

from gpuvigil.app.agent.run import run_agent
from gpuvigil.cli.options.dcgm import DcgmCommand, dcgm_options
from gpuvigil.cli.options.shared import (
    check_options,
    driver_root_option,
    host_root_option,
    key_file_option,
    state_dir_option,
    xid_options,
)
from gpuvigil.cli.options.value_types import Duration
from gpuvigil.config.agent import AgentConfig


@click.command(
    cls=DcgmCommand,
    settings=AgentConfig,
    short_help="Export this node's GPU metrics, and report its faults.",
    epilog="dcgm-exporter's variables work too. Its other flags are accepted with a warning.",
)
@option(
    "--deadline",
    type=Duration(),
    help="A GPU that takes longer to answer counts as hung. Its first sample gets more time.",
)
@option(
    "--session",
    type=click.Choice(["keep", "per-sample"]),
    help="per-sample closes NVML after each sample. Use it if the driver is unloaded without "
    "`gpuvigil pause`.",
)
@option(
    "--host-label",
    type=click.Choice(["Hostname", "hostname"]),
    help="The name of the host label. dcgm-exporter uses hostname from 4.8.3.",
)
@option(
    "--kernel-log",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="The kernel log: /dev/kmsg, or a text file to follow.",
)
@option(
    "--no-faults",
    is_flag=True,
    help="Only export metrics. Run no checks, and do not look for XIDs.",
)
@option(
    "--hung-after",
    type=Duration(),
    help="Report driver-hung if a killed worker process still exists after this time.",
)
@check_options
@xid_options
@key_file_option
@state_dir_option
@host_root_option
@driver_root_option
@dcgm_options
def agent(config: AgentConfig, warnings: list[str]) -> None:
    """Serve dcgm-exporter's metrics directly from NVML, and report this node's GPU faults.

    It serves /metrics, /health and /v1/report. It starts even if there is no driver yet.
    """
    run_agent(config, warnings)
