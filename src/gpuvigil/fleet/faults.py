"""The faults of a whole fleet, as the code that quarantines needs them."""

import asyncio
from collections.abc import Callable, Mapping
from functools import cache, partial

from gpuvigil.core.health.fault_tracking import Cases
from gpuvigil.core.health.node_condition import Outlook, outlook_of
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.model.restart_targets import Why
from gpuvigil.core.monitoring.node_state import Dossier
from gpuvigil.core.remediation.quarantine import Survey


class Dockets:
    """`dossiers` is the watch's own mapping. `on_fault` is called at once for a new fault."""

    def __init__(
        self,
        dossiers: Mapping[str, Dossier],
        clock: Callable[[], float],
        on_fault: Callable[[Dossier], None],
    ) -> None:
        self.news = asyncio.Event()
        self._dossiers = dossiers
        self._clock = clock
        self._on_fault = on_fault
        self._troubled: set[str] = set()

    def cases(self, machines: Mapping[str, str] | None = None) -> Mapping[str, Cases]:
        in_the_fleet = cache(lambda: {gpu for it in self._dossiers.values() for gpu in it.gpus})
        troubled = (self._dossiers[name] for name in self._troubled if name in self._dossiers)
        return {
            known.node.name: known.believed_cases(in_the_fleet)
            for known in troubled
            if machines is None or machines.get(known.node.name) == known.node.machine
        }

    def survey(self) -> Survey:
        nodes = [known.node for known in self._dossiers.values()]
        vetoes = {node.name: node.controls.veto for node in nodes}
        hands_off = {name: it for name, it in vetoes.items() if it and it.why is Why.HANDS_OFF}
        return Survey({node.name: node.machine for node in nodes}, hands_off)

    def outlooks(self) -> dict[str, Outlook | None]:
        return {name: outlook_of(known) for name, known in self._dossiers.items()}

    def adopt(self, ledger: Ledger) -> None:
        self._troubled &= self._dossiers.keys()
        for name in self._troubled.union(ledger.quarantines, ledger.closed):
            if known := self._dossiers.get(name):
                self._change(known, partial(known.docket.adopt, ledger, known.node.machine))

    def note_word(self, known: Dossier) -> None:
        self._change(known, partial(known.docket.note_word, known.history.word))

    def note_page(self, known: Dossier) -> None:
        self._change(known, partial(known.docket.note_page, known.node, known.history))

    def _change(self, known: Dossier, change: Callable[[float], None]) -> None:
        name, before = known.node.name, known.docket.cases
        change(self._clock())
        after = known.docket.cases
        if self._dossiers.get(name) is not known:
            return
        if after:
            self._troubled.add(name)
        else:
            self._troubled.discard(name)
        if after != before:
            self.news.set()
        if after.keys() - before.keys():
            self._on_fault(known)
