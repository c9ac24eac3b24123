"""Where a fleet's ledger, lead and marks are."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from gpuvigil.core.interfaces import Isolator, LeaderElection, Store
from gpuvigil.platforms.kubernetes.actions.condition_publisher import ConditionPublisher
from gpuvigil.platforms.kubernetes.actions.events import NodeEvents


@dataclass
class Site:
    store: Store
    leader: LeaderElection | None = None
    isolator: Isolator | None = None
    node_events: NodeEvents | None = None
    publisher: ConditionPublisher | None = None
    loops: list[Callable[[], Coroutine[Any, Any, None]]] = field(default_factory=list)
    """To be run for as long as the site is used."""
