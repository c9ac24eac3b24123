"""A node follows its own faults from one health check to the next, by the rules of a watch."""

from collections.abc import AsyncIterator

from msgspec.structs import replace

from gpuvigil.controllers.restore import restored_survey
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health.node_faults import Docket
from gpuvigil.core.interfaces import Marker
from gpuvigil.core.model.agent_report import Silence, Witness
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.remediation.quarantine import Change, Terms, rule, to_mark, with_strays
from gpuvigil.storage.ledger_client import Keeper


def follow(docket: Docket, name: str, word: Witness | Silence, ledger: Ledger, now: float) -> None:
    if (stamp := ledger.released.get(name, docket.release)) and stamp != docket.release:
        docket.release = stamp
        docket.waive(stamp)
    held = ledger.quarantines.get(name)
    docket.adopt(ledger, held.machine if held else "", now)
    docket.note_word(word, now)


async def settle_own(
    docket: Docket, name: str, word: Witness | Silence, keeper: Keeper, marker: Marker, hold: float
) -> AsyncIterator[Change]:
    """The fleet's budget is the marker's to keep. Raises PlatformError."""
    own = await restored_survey(marker, keeper)

    def edit(stored: Ledger) -> Ledger | None:
        now = keeper.clock()
        ledger = with_strays(stored, own, now)
        follow(docket, name, word, ledger, now)
        # A watch on this host may keep other nodes in the same ledger.
        others = dict.fromkeys(ledger.closed, "")
        others |= {other: held.machine for other, held in ledger.quarantines.items()}
        survey = replace(own, machines={**others, **own.machines})
        everyone = len(survey.machines)
        ledger = rule(ledger, {name: docket.cases}, survey, everyone, Terms(hold, 100), now).ledger
        return None if ledger == stored else ledger

    await keeper.change(edit)
    follow(docket, name, word, keeper.ledger, keeper.clock())
    veto = own.vetoes.get(name)
    if not (refusal := keeper.switched_off or (veto and veto.detail)):
        async for change in marker.settle(name, to_mark(name, keeper.ledger, docket.cases, own)):
            yield change
    elif docket.cases:
        raise PlatformError(refusal)
