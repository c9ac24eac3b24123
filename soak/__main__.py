"""The full soak, on a control plane of its own."""

import resource
import sys
import tempfile
from pathlib import Path

import click

from soak.faults import DECK
from soak.run import Soak
from soak.scale import Scale
from soak.summary import summary
from tests.support.kubernetes.control_plane import control_plane
from tests.support.kubernetes.manifests import NAMESPACE
from tests.support.waiting import eventually

LOG = Path(".soak/log")


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1)
@click.option("--nodes", default=Scale.nodes)
@click.option("--faults", default=Scale.faults)
@click.option("--kills", default=Scale.kills, help="Of the watch.")
@click.option("--api-restarts", default=Scale.api_restarts)
@click.option("--slack", default=Scale.slack, help="Stretches each promise, on a busy machine.")
@click.argument("watch_options", nargs=-1)
def main(seed, watch_options, **size):
    """Exits 1 on any breach. Options after -- go to the watch, and the checks do not know them."""
    # Each node takes three listening sockets and their connections.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    LOG.parent.mkdir(exist_ok=True)
    print(f"The faults and the watch's events go to {LOG}.", flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        control_plane(folder) as plane,
        LOG.open("w") as log,
    ):
        plane.kubectl("create", "namespace", NAMESPACE)
        eventually(lambda: plane.items(f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts"))
        soak = Soak(plane, Scale(**size), DECK, seed, log, watch_options)
        soak.run()
    print(*summary(soak), sep="\n")
    sys.exit(bool(soak.truth.breaches))


if __name__ == "__main__":
    main()
