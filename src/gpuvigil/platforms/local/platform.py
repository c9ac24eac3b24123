"""Checks this host alone, and restarts its exporter and hostengine with systemd."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from gpuvigil.clients.hostengine import ask_hostengine
from gpuvigil.config.repair import RepairConfig
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import (
    Inventory,
    KnownGpu,
    Node,
    all_passed_through,
)
from gpuvigil.core.model.restart_targets import Component, Refusal, RestartTargets, Role, SkipReason
from gpuvigil.core.monitoring.causes import Diagnostics
from gpuvigil.node import systemd
from gpuvigil.node.host import HostGpus, read_host
from gpuvigil.platforms.direct import DirectPlatform

_SOURCE = "PCI and /proc/driver/nvidia"
_NO_DRIVER = Finding(
    Code.DRIVER_NOT_READY,
    "the host has NVIDIA GPUs, but the driver is not loaded",
    "Load the driver before you restart anything. To see why it did not load, run `sudo dmesg | "
    "grep -i nvrm`",
)


@dataclass
class LocalPlatform(DirectPlatform):
    target: Node
    """The exporter's address, and the GPU count if the user gave one."""
    host_root: Path
    repair: RepairConfig | None = None
    """None in an audit, which does not ask systemd."""
    _had_gpus: bool = False
    _seen: dict[Role, systemd.Service] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._command = self.repair.command() if self.repair else None

    async def inventory(self) -> Inventory:
        try:
            node = await self.recheck(self.target)
        except PlatformError as error:
            restart_targets = RestartTargets(blocker=Refusal(SkipReason.NOT_OURS, str(error)))
            node = self._counted(read_host(self.host_root))
            node = node and replace(node, restart_targets=restart_targets)
        return Inventory("local", f"this host's {_SOURCE}", (node,) if node else ())

    async def collect_diagnostics(self, node: Node) -> Diagnostics | None:
        if not self.repair or not node.restart_targets.hostengine_is_separate:
            return None
        port = self.repair.hostengine_port
        return Diagnostics(await ask_hostengine("127.0.0.1", port, self.http.timeout))

    def remember(self, machines: Mapping[str, str]) -> None:
        self._had_gpus = self.target.name in machines

    async def memory(self) -> Mapping[str, float]:
        service = self._seen.get(Role.EXPORTER)
        used = systemd.working_set(service, self.host_root) if service else None
        return {self.target.name: used} if used else {}

    async def recheck(self, node: Node) -> Node | None:
        found = self._counted(read_host(self.host_root))
        return await self._with_services(found, self.repair) if found and self.repair else found

    async def evidence(self, node: Node) -> dict[str, str]:
        texts = await super().evidence(node)
        for role, service in list(self._seen.items()):
            texts[f"{role} status"] = str(service)
            with suppress(PlatformError):
                texts[f"{role} log"] = await systemd.journal(service.name, self.http.timeout)
        return texts

    async def restart(self, node: Node, component: Component) -> bool:
        assert self.repair
        if self._command:
            await self._command.restart(node, component.role)
            return True
        if (await systemd.show(component.name, self.http.timeout)).invocation != component.identity:
            return False
        await systemd.try_restart(component.name, self.repair.timeouts.step_timeout)
        return True

    def _counted(self, host: HostGpus) -> Node | None:
        node = replace(self.target, partly_hidden=bool(host.passed_through))
        if host.addresses and not host.driver_loaded:
            node = replace(node, suspects=(_NO_DRIVER,))
        if host.passed_through >= (node.expected or 1) and not host.addresses:
            return Node(node.name, unavailable=all_passed_through(host.passed_through))
        if node.expected is not None:
            return node
        if host.addresses:
            known = tuple(KnownGpu(pci=address) for address in host.addresses)
            return replace(node, expected=len(known), expected_from=_SOURCE, known_gpus=known)
        return None if host.countable and not self._had_gpus else node

    async def _with_services(self, node: Node, repair: RepairConfig) -> Node:
        if self._command:
            return replace(
                node,
                restart_targets=replace(self._command.restart_targets(), version=self._version()),
            )
        names = {Role.HOSTENGINE: repair.hostengine_unit, Role.EXPORTER: repair.exporter_unit}
        self._seen = {role: await systemd.show(it, self.http.timeout) for role, it in names.items()}
        active = {role: service for role, service in self._seen.items() if service.is_active}
        own = self._seen[Role.EXPORTER]
        stopped = Refusal(
            SkipReason.NOT_OURS,
            f"{own.name} is {own.state}, and gpuvigil does not start a stopped unit",
        )
        young = [
            it.name
            for it in active.values()
            if it.age is not None and it.age < repair.timeouts.grace
        ]
        restart_targets = RestartTargets(
            tuple(
                Component(role, service.name, service.invocation)
                for role, service in active.items()
            ),
            frozenset(active),
            hostengine_is_separate=Role.HOSTENGINE in active,
            blocker=None if own.is_active else stopped,
            run=own.invocation,
            version=self._version(),
            memory_limit=own.memory_limit,
        )
        return replace(
            node,
            restart_targets=restart_targets,
            starting=f"{young[0]} is starting" if young else None,
        )

    def _version(self) -> str:
        files = [
            *self.host_root.glob("etc/dcgm-exporter/*"),
            self.host_root / "usr/bin/dcgm-exporter",
        ]
        times = []
        for file in sorted(files):
            with suppress(OSError):
                times.append(file.stat().st_mtime_ns)
        return str(times)
