"""Drains and undrains Slurm nodes. Running jobs finish.

A node has one reason, and Slurm has no compare-and-set. So each write comes right after a read, and
is read back.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health.recovery import priority
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.restart_targets import Refusal, SkipReason
from gpuvigil.core.remediation.quarantine import IsolationState, MarkChange
from gpuvigil.formats.slurm.drain_reason import Author, Drain, read_reason, write_reason
from gpuvigil.formats.slurm.nodes import SlurmNode
from gpuvigil.platforms.slurm.nodes import (
    has_reason_from_registration,
    machine_of,
    others_reason,
    our_drain,
    went_down_by_itself,
)
from gpuvigil.platforms.slurm.scontrol import Scontrol

# In these states Slurm sets or clears the drain flag itself.
_NO_CHANGE = frozenset({"REBOOT_ISSUED", "POWERING_DOWN", "INVALID_REG"})
# In these states Slurm may need the drain to empty the node.
_NO_UNDRAIN = frozenset({"REBOOT_REQUESTED", "POWER_DOWN"})
# Slurm does not power up a drained node, so it could never show that it has recovered.
_NO_DRAIN = frozenset({"POWERED_DOWN", "POWERING_UP"})


class SlurmDrainer:
    def __init__(
        self,
        scontrol: Scontrol,
        author: Author | None,
        max_age: float = 0,
        hosts_blockers: Callable[[], Mapping[str, Refusal]] = dict,
    ) -> None:
        """`author` is None for a person, who may undo the drains of both authors."""
        self._scontrol = scontrol
        self._author = author
        self._max_age = max_age
        self._hosts_blockers = hosts_blockers
        self._records: Mapping[str, SlurmNode] = {}

    async def isolation_state(self) -> IsolationState:
        records = self._records = await self._list()
        blockers = {name: self._blocker(record) for name, record in records.items()}
        drains = {name: self._own(record) for name, record in records.items()}
        return IsolationState(
            {name: machine_of(record) for name, record in records.items()},
            {
                **self._hosts_blockers(),
                **{name: blocker for name, blocker in blockers.items() if blocker},
            },
            {name: (drain.fault,) for name, drain in drains.items() if drain},
            names_one_fault=True,
            overwritten={name for name, it in records.items() if has_reason_from_registration(it)},
        )

    def marks(self) -> dict[str, list[str]]:
        drains = {name: our_drain(record) for name, record in self._records.items()}
        return {
            name: [f"drained by the {drain.author} for {drain.summary}"]
            for name, drain in drains.items()
            if drain
        }

    def holds_whole(self, node: str) -> bool:
        return node in self._records and our_drain(self._records[node]) is not None

    async def reconcile(
        self, name: str, faults: Sequence[Fault], whole: bool = False
    ) -> AsyncIterator[MarkChange]:
        if name not in self._records or self._matches(self._records[name], faults):
            return
        record = await self._scontrol.node(name)
        if not record or self._matches(record, faults):
            return
        if blocker := self._blocker(record):
            raise PlatformError(blocker.detail)
        before = self._own(record)
        if not faults:
            yield await self._undrain(name, before, went_down_by_itself(record))
        elif before and "DRAIN" not in record.state:
            # Slurm drops the drain when a reboot outlasts ResumeTimeout. With ReturnToService=2 the
            # node would then get work as it registers. Slurm's words in the reason must stay.
            await self._write(name, record.reason)
        elif before:
            await self._write(name, write_reason(before.author, faults))
        else:
            yield await self._drain(name, faults)

    async def restore(self, name: str, faults: Sequence[Fault]) -> bool:
        def can_restore(record: SlurmNode | None) -> bool:
            is_valid = record and "INVALID_REG" not in record.state
            return bool(record and is_valid and has_reason_from_registration(record))

        if not can_restore(self._records.get(name)) or name in self._hosts_blockers():
            return False
        if can_restore(await self._scontrol.node(name)):
            await self._write(name, write_reason(self._author or Author.WATCH, faults))
        return True

    async def _list(self) -> Mapping[str, SlurmNode]:
        return await self._scontrol.nodes(self._max_age)

    async def _drain(self, name: str, faults: Sequence[Fault]) -> MarkChange:
        await self._write(name, write_reason(self._author or Author.WATCH, faults))
        return MarkChange("drain", "drain", "drained the node", max(faults, key=priority))

    async def _write(self, name: str, reason: str) -> None:
        await self._scontrol.drain(name, reason)
        record = await self._scontrol.node(name)
        if not record or "DRAIN" not in record.state or record.reason != reason:
            raise PlatformError("it was drained, but someone changed that at once")

    async def _undrain(self, name: str, drain: Drain | None, resume: bool) -> MarkChange:
        await (self._scontrol.resume if resume else self._scontrol.undrain)(name)
        record = await self._scontrol.node(name)
        if record and "DRAIN" in record.state:
            raise PlatformError("it was undrained, but someone drained it again at once")
        detail = "resumed the node, which Slurm had set DOWN" if resume else "undrained the node"
        if record and "DOWN" in record.state:
            detail += f", which is DOWN until `scontrol update NodeName={name} State=RESUME`"
        if drain and drain.author is Author.HEALTHCHECK and not self._author:
            detail += (
                " (its health check drains it again, unless you also run the release on the node "
                "itself)"
            )
        return MarkChange("undrain", "drain", detail, drain.fault if drain else None)

    def _own(self, record: SlurmNode) -> Drain | None:
        drain = our_drain(record)
        return drain if drain and self._author in (None, drain.author) else None

    def _matches(self, record: SlurmNode, faults: Sequence[Fault]) -> bool:
        drain = self._own(record)
        if not drain or not faults:
            return not drain and not faults
        wanted = read_reason(write_reason(drain.author, faults))
        assert wanted
        # A repeated XID has a new id. Do not risk a write only for that.
        same_id = replace(drain.fault, id=wanted.fault.id)
        return "DRAIN" in record.state and (wanted.summary, wanted.fault) == (
            drain.summary,
            same_id,
        )

    def _blocker(self, record: SlurmNode) -> Refusal | None:
        if reason := others_reason(record):
            return Refusal(
                SkipReason.MANAGED, f"someone else has taken it out of service: {reason}"
            )
        if (drain := our_drain(record)) and not self._own(record):
            return Refusal(SkipReason.MANAGED, f"the {drain.author} has drained it")
        if flags := sorted(record.state & (_NO_CHANGE | (_NO_UNDRAIN if drain else _NO_DRAIN))):
            return Refusal(SkipReason.PAUSED, f"it is {flags[0]} in Slurm")
        return None
