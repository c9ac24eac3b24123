"""Shows an audit from a Slurm login pod, as part of the demo."""

import socket
from datetime import UTC, datetime

import click

from gpuvigil.clients.access import Access
from gpuvigil.clients.http import open_http
from gpuvigil.config.fleet import Config
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.monitoring.report import Verdict
from gpuvigil.core.text import counted
from gpuvigil.fleet.audit import Audit
from gpuvigil.platforms.slurm.cluster import SlurmCluster
from gpuvigil.platforms.slurm.exporter_discovery import ExporterDiscovery
from gpuvigil.platforms.slurm.nodes import NodeDefaults
from gpuvigil.report.summary import headline, node_counts
from gpuvigil.sim.demo import COLLECT_INTERVAL, GPUS_PER_NODE, NODES
from gpuvigil.sim.exporter import SimExporter, serving
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.service import service
from gpuvigil.sim.slurm import SimSlurm, idle_node


async def login_pod_audit() -> bool:
    """Return whether every node was seen through the Service, with fresh data."""
    click.echo(
        f"\nNow `gpuvigil audit` from a Slurm login pod. Each of {NODES} nodes refuses at its own "
        "address,\nand the exporters' Service answers from any one of them:\n"
    )
    hosts = {f"slurm-{number}": f"gpu-{number + 1:02}" for number in range(NODES)}
    slurm = SimSlurm(idle_node(name, GPUS_PER_NODE, host) for name, host in hosts.items())
    exporters = [
        SimExporter(host, gpus_of(host, GPUS_PER_NODE), COLLECT_INTERVAL) for host in hosts.values()
    ]
    detection = DetectionConfig(COLLECT_INTERVAL)
    # A port that is bound but does not listen refuses connections, and no one else can take it.
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        async with (
            serving(exporters),
            service([it.address for it in exporters]) as url,
            open_http(detection.timeout) as http,
        ):
            discovery = ExporterDiscovery(http, Access(), url, "a stand-in", detection.settle_time)
            settings = NodeDefaults(port=refusing.getsockname()[1])
            cluster = SlurmCluster(http, Access(), slurm, settings, discovery)
            audit = Audit(cluster, Config(detection=detection))
            await audit.run()

    report = audit.report(datetime.now(UTC))
    click.echo(f"  {report.verdict.upper()}  {headline(report)}; {node_counts(report)}")
    click.echo(f"  From {report.detected_by}.")
    proven = [node for node in report.nodes if node.gpus.fresh == GPUS_PER_NODE]
    click.echo(f"  {len(proven)} of {counted(NODES, 'node')} are proven fresh.")
    return report.verdict is Verdict.OK and len(proven) == NODES
