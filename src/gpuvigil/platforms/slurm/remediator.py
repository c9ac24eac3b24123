"""Waits for a drained Slurm node's jobs, and lets Slurm reboot it."""

from collections.abc import Callable, Mapping

from gpuvigil.clients.command import run_program
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Remediator
from gpuvigil.core.model.remediation import Remediation, Step, Wait
from gpuvigil.core.model.restart_targets import Refusal, SkipReason
from gpuvigil.core.remediation.machine import SUCCEEDED, TAKEN_OVER, Progress, failed, running
from gpuvigil.core.text import listed
from gpuvigil.formats.slurm.drain_reason import Author
from gpuvigil.platforms.slurm.nodes import has_reason_from_registration, others_reason, our_drain
from gpuvigil.platforms.slurm.scontrol import Scontrol, one_node

_REBOOT = frozenset({"REBOOT_REQUESTED", "REBOOT_ISSUED"})
_BUSY = _REBOOT | {"POWER_DOWN", "POWERING_DOWN", "POWERED_DOWN", "POWERING_UP", "MAINTENANCE"}
_ON_A_NODE = "RUNNING,SUSPENDED,STOPPED,CONFIGURING,COMPLETING"


class SlurmRemediator(Remediator):
    def __init__(
        self,
        scontrol: Scontrol,
        timeout: float,
        hosts_blockers: Callable[[], Mapping[str, Refusal]],
        address_of: Callable[[str], str],
    ) -> None:
        self._scontrol, self._timeout = scontrol, timeout
        self._hosts_blockers, self._address_of = hosts_blockers, address_of

    async def host_of(self, node: str) -> str:
        return self._address_of(node)

    async def obstacle(self, node: str) -> Wait | None:
        if blocker := self._hosts_blockers().get(node):
            return Wait(
                TAKEN_OVER if blocker.why is SkipReason.HANDS_OFF else "maintenance", blocker.detail
            )
        if not (record := await self._scontrol.node(node)):
            return Wait("mark", "Slurm does not list it")
        if (reason := others_reason(record)) and not has_reason_from_registration(record):
            return Wait(TAKEN_OVER, f"it is out of service with their reason: {reason}")
        if flags := sorted(record.state & _BUSY):
            return Wait("maintenance", f"it is {flags[0]} in Slurm")
        drain = our_drain(record)
        if not (drain and drain.author is Author.WATCH and "DRAIN" in record.state):
            return Wait("mark", "it does not have the watch's drain")
        return None

    async def drain(self, it: Remediation, evicts_jobs: bool) -> Progress:
        """Jobs always finish."""
        options = "--noheader", "--all", f"--states={_ON_A_NODE}", "--format=%i"
        squeue = ["squeue", *options, f"--nodelist={one_node(it.node)}"]
        if jobs := (await run_program(squeue, self._timeout, only_stdout=True)).split():
            return running("jobs", f"these jobs still run: {listed(jobs, 8)}")
        return SUCCEEDED

    async def reboot(self, it: Remediation, is_first: bool) -> Progress:
        """With ASAP or nextstate, Slurm could return the node to service before its test."""
        if is_first:
            try:
                await self._scontrol.run("reboot", one_node(it.node))
                said = "Slurm has skipped it"
            except PlatformError as error:
                said = str(error)
            record = await self._scontrol.node(it.node)
            if not (record and record.state & _REBOOT):
                return failed(f"the reboot was not requested: {said}")
        return running("boot", "its agent has not reported a new boot ID yet")

    async def cancel(self, it: Remediation) -> None:
        record = await self._scontrol.node(it.node) if it.step is Step.REBOOTING else None
        if record and "REBOOT_REQUESTED" in record.state:
            await self._scontrol.run("cancel_reboot", one_node(it.node))
