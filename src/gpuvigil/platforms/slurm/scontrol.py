"""Runs `scontrol`, without a shell and with a timeout for each call."""

import asyncio
import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from gpuvigil.clients.command import MOST_OUTPUT, run_program
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.text import clipped
from gpuvigil.formats.slurm.nodes import SlurmNode, read_nodes

_PACKAGED = (Path("/usr/bin"), Path("/bin"))
_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
# To scontrol, anything else is a list of nodes, an option, or all nodes.
_ONE_NODE = re.compile(r"(?!(?i:all)$)\w[\w.-]*", re.ASCII)


def is_slurm_host(environment: Mapping[str, str]) -> bool:
    """Return whether Slurm is set up here. It does not run scontrol, which could query DNS."""
    program = shutil.which("scontrol", path=environment.get("PATH"))
    if not program:
        return False
    if config := environment.get("SLURM_CONF"):
        return Path(config).is_file()
    # A distribution's package may be installed but unused. A site's own build is in use.
    on_purpose = Path(program).parent not in _PACKAGED or "SLURM_CONF_SERVER" in environment
    return on_purpose or any(Path(config).is_file() for config in _CONFIGS)


class Scontrol:
    """Methods raise PlatformError."""

    def __init__(self, timeout: float, program: str = "scontrol") -> None:
        self._timeout = timeout
        self._program = program
        self._nodes: dict[str, SlurmNode] = {}
        self._listed_at = -math.inf

    async def nodes(self, max_age: float = 0) -> Mapping[str, SlurmNode]:
        now = asyncio.get_running_loop().time()
        if now - self._listed_at >= max_age:
            self._nodes = read_nodes(await self.run("--all", "--future", "show", "node"))
            self._listed_at = now
        return self._nodes

    async def node(self, name: str) -> SlurmNode | None:
        """Read one node, without the cache."""
        try:
            found = read_nodes(await self.run("--all", "--future", "show", "node", one_node(name)))
        except PlatformError as error:
            if not str(error).endswith(f"Node {name} not found"):
                raise
            found = {}
        self._nodes = {other: it for other, it in self._nodes.items() if other != name} | found
        return found.get(name)

    def cached(self, name: str) -> SlurmNode | None:
        return self._nodes.get(name)

    async def drain(self, name: str, reason: str) -> None:
        await self.run("update", f"NodeName={one_node(name)}", "State=DRAIN", f"Reason={reason}")

    async def undrain(self, name: str) -> None:
        """Clear the drain. RESUME would also return a DOWN node to service, and cancel a reboot."""
        await self.run("update", f"NodeName={one_node(name)}", "State=UNDRAIN")

    async def resume(self, name: str) -> None:
        await self.run("update", f"NodeName={one_node(name)}", "State=RESUME")

    async def run(self, *words: str) -> str:
        try:
            text = await run_program([self._program, *words], self._timeout)
        except PlatformError as error:
            raise PlatformError(f"cannot ask slurmctld: {error}") from None
        if len(text) >= MOST_OUTPUT:
            raise PlatformError(f"Slurm's answer is past the limit of {MOST_OUTPUT >> 20} MiB")
        return text


def one_node(name: str) -> str:
    if not _ONE_NODE.fullmatch(name):
        raise PlatformError(f"{clipped(name)!r} is not the name of one Slurm node")
    return name
