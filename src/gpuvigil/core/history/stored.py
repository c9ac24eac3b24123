"""The history as it is stored, and which watch may write it."""

from msgspec import Struct, field
from msgspec.structs import replace

from gpuvigil.core.history.incident import Incident
from gpuvigil.core.history.timeline import Timeline

VERSION = 1


class Writer(Struct, frozen=True):
    id: str
    acts: bool
    nodes: int
    expires: float
    """By this time it has written again, if it still runs."""


class Head(Struct):
    """Everything but the incidents."""

    version: int
    time: float
    complete_since: float
    faults_complete_since: float
    writer: Writer | None = None
    parts: tuple[int, ...] = ()
    """The documents with incidents that must exist."""
    timeline: Timeline = field(default_factory=Timeline)

    def is_written(self, now: float) -> bool:
        """Return whether a watch records the history now."""
        return self.writer is not None and now <= self.writer.expires


class History(Struct, frozen=True):
    head: Head | None = None
    incidents: tuple[Incident, ...] = ()
    problems: tuple[str, ...] = ()
    """What is lost or cannot be read."""
    is_redacted: bool = False

    @property
    def nodes(self) -> set[str]:
        return {it.node for it in self.incidents}.union(
            self.head.timeline.nodes if self.head else ()
        )

    @property
    def pools(self) -> set[str]:
        spans = self.head.timeline.nodes.values() if self.head else ()
        return {it.pool for each in (*spans, self.incidents) for it in each}

    def redacted(self) -> "History":
        return replace(
            self, incidents=tuple(it.redacted() for it in self.incidents), is_redacted=True
        )


def may_write(head: Head | None, own: Writer, is_new: bool, now: float) -> bool:
    """Watches that do not act have no lease, and still only one of them may write.

    The leader comes first, then the watch with the most nodes, and then the one that started last.
    """
    other = head.writer if head and head.is_written(now) else None
    if not other or other.id == own.id or own.acts:
        return True
    return not other.acts and (own.nodes > other.nodes or (is_new and own.nodes == other.nodes))
