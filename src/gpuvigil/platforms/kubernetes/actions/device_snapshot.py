"""A snapshot of the nodes, their DRA devices and all DeviceTaintRules."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.platforms.kubernetes.actions.rules_api import RulesApi
from gpuvigil.platforms.kubernetes.actions.taints import Rule
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError
from gpuvigil.platforms.kubernetes.client.informer import Informer
from gpuvigil.platforms.kubernetes.discovery import listing
from gpuvigil.platforms.kubernetes.discovery.nodes import NodeFacts
from gpuvigil.platforms.kubernetes.discovery.slices import DeviceFacts, SliceFacts, current_devices


class SlicesByNode:
    def __init__(self, slices: Iterable[SliceFacts] = ()) -> None:
        self._all = list(slices)
        self._by_node = defaultdict[str, list[SliceFacts]](list)
        for each in self._all:
            self._by_node[each.node].append(each)

    def of(self, node: str) -> Sequence[SliceFacts]:
        return self._by_node.get(node, ())

    def updated(self, slices: Iterable[SliceFacts]) -> "SlicesByNode":
        """Slices seldom change, and sorting those of a large fleet would delay each taint."""
        slices = list(slices)
        return self if slices == self._all else SlicesByNode(slices)


class DeviceSnapshot:
    def __init__(
        self,
        nodes: Iterable[NodeFacts],
        slices: SlicesByNode,
        rules: Iterable[Rule] | ApiError,
    ) -> None:
        """`rules` is the error if they could not be listed."""
        self.nodes = {node.name: node for node in nodes}
        self.rules_trouble = rules if isinstance(rules, ApiError) else None
        self.rules = [] if isinstance(rules, ApiError) else list(rules)
        self.slices = slices
        self._blocking = defaultdict[str, list[Rule]](list)
        for rule in self.rules:
            if rule.mark and rule.fault:
                self._blocking[rule.mark.node].append(rule)

    def devices(self, node: str) -> list[DeviceFacts]:
        return current_devices(self.slices.of(node))

    def blocking(self, node: str) -> list[Rule]:
        return self._blocking.get(node, [])

    def marked(self) -> dict[str, tuple[Fault, ...]]:
        """Return the faults that our marks name.

        Marks of a replaced node of the same name have none.
        """
        found = defaultdict[str, dict[str, Fault]](dict)
        ruled = (rule.mark for rules in self._blocking.values() for rule in rules)
        for mark in filter(None, (*ruled, *(node.mark for node in self.nodes.values()))):
            is_current = mark.node in self.nodes and self.nodes[mark.node].uid == mark.machine
            found[mark.node] |= {fault.device_key: fault for fault in mark.faults if is_current}
        return {name: tuple(faults.values()) for name, faults in found.items()}


async def cached_snapshot(
    nodes: Informer[NodeFacts],
    slices: Informer[SliceFacts],
    rules: Informer[Rule],
    last: SlicesByNode,
) -> DeviceSnapshot:
    """Take a snapshot from the informers. Raises PlatformError if they are out of date.

    With an old list of nodes, a new node would look deleted.
    """
    for informer in (nodes, slices, rules):
        await informer.tried.wait()
    if trouble := nodes.trouble or slices.trouble:
        raise PlatformError(trouble.evidence)
    unlisted = rules.error if rules.items is None else None
    return DeviceSnapshot(
        (nodes.items or {}).values(),
        last.updated((slices.items or {}).values()),
        unlisted or (rules.items or {}).values(),
    )


async def listed_snapshot(api: Api, rules_api: RulesApi) -> DeviceSnapshot:
    """Take a snapshot by listing. Raises PlatformError."""
    try:
        slices, rules = await listing.slice_collection(api), await rules_api.locate()
        return DeviceSnapshot(
            await listing.NODES.list(api),
            SlicesByNode(await slices.list(api) if slices else ()),
            await rules.list(api) if rules else (),
        )
    except ApiError as error:
        raise PlatformError(error.with_rule) from None
