"""Decides which DeviceTaintRules a node should have, and builds their JSON."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from gpuvigil.core.health.node_condition import InfoTaint
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.injection import TAINT_KEYS
from gpuvigil.formats.kubernetes.dra import DeviceSelector, RuleObject
from gpuvigil.formats.kubernetes.meta import Taint
from gpuvigil.platforms.kubernetes.actions import owner_annotation
from gpuvigil.platforms.kubernetes.client.api import OURS
from gpuvigil.platforms.kubernetes.discovery.nodes import NodeFacts
from gpuvigil.platforms.kubernetes.discovery.slices import DRIVER, DeviceFacts

BLOCKING, INFORMING = "NoSchedule", "None"
_UNMONITORED = Taint(f"{DRIVER}/unmonitored", "", INFORMING)


class Rule(Struct, frozen=True):
    name: str
    selector: DeviceSelector
    taint: Taint
    mark: owner_annotation.OwnerAnnotation | None
    """None if the rule is someone else's."""
    uid: str = ""

    @property
    def fault(self) -> Fault | None:
        return self.mark.faults[0] if self.mark and self.mark.faults else None

    def covers(self, device: DeviceSelector) -> bool:
        mine = self.selector
        pairs = (mine.driver, device.driver), (mine.pool, device.pool), (mine.device, device.device)
        return all(chosen in ("", actual) for chosen, actual in pairs)

    def is_intact(self, wanted: "Rule") -> bool:
        """Return whether it matches `wanted`.

        An administrator may change the effect to NoExecute.
        """
        fits = self.taint.effect in (wanted.taint.effect, "NoExecute")
        return fits and (self.selector, self.taint.key) == (wanted.selector, wanted.taint.key)


def rule_facts(rule: RuleObject) -> Rule:
    meta = rule.metadata
    mark = owner_annotation.read_mark(meta.annotations.mark, meta.name)
    ours = OURS.items() <= meta.labels.items()
    selector = rule.spec.device_selector or DeviceSelector()
    return Rule(meta.name, selector, rule.spec.taint, mark if ours else None, meta.uid)


def body_of(rule: Rule, version: str) -> dict[str, object]:
    selector, mark = rule.selector, rule.mark
    # A selector that lacks any of these taints a whole pool, or the whole cluster.
    if not (selector.driver and selector.pool and selector.device and mark):
        raise ValueError(f"{rule.name} does not name one device")
    taint = {"key": rule.taint.key, "effect": rule.taint.effect}
    return {
        "apiVersion": f"resource.k8s.io/{version}",
        "kind": "DeviceTaintRule",
        "metadata": {
            "name": rule.name,
            "labels": OURS,
            "annotations": owner_annotation.annotation(
                rule.name, mark.node, mark.machine, mark.faults
            ),
        },
        "spec": {
            "deviceSelector": selector,
            "taint": taint | ({"value": rule.taint.value} if rule.taint.value else {}),
        },
    }


def blocking_rules(
    node: NodeFacts, devices: Sequence[DeviceFacts], faults: Iterable[Fault]
) -> Iterator[Rule]:
    for fault in faults:
        value = str(fault.xid) if fault.code is Code.XID and fault.xid is not None else fault.check
        taint = Taint(TAINT_KEYS[fault.code], value, BLOCKING)
        yield from (_rule(node, device, taint, fault) for device in _affected(devices, fault))


def informing_rules(
    node: NodeFacts, devices: Sequence[DeviceFacts], info_taints: Iterable[InfoTaint]
) -> Iterator[Rule]:
    """Return one rule for each device and key.

    The first XID stays, so later ones cause no writes.
    """
    taints: dict[tuple[DeviceFacts, str], Taint] = {}
    for info_taint in info_taints:
        taint = (
            _UNMONITORED
            if info_taint.xid is None
            else Taint(TAINT_KEYS[Code.XID], str(info_taint.xid), INFORMING)
        )
        for device in devices:
            in_instance = info_taint.instances is None or device.instance in info_taint.instances
            if info_taint.gpu in (None, device.uuid) and in_instance and not device.vfio:
                taints.setdefault((device, taint.key), taint)
    return (_rule(node, device, taint, None) for (device, _), taint in taints.items())


def selector_of(device: DeviceFacts) -> DeviceSelector:
    return DeviceSelector(DRIVER, device.pool, device.name)


def spelled(taint: Taint) -> str:
    return f"{taint.key}={taint.value}".removesuffix("=") + f":{taint.effect}"


def _affected(devices: Sequence[DeviceFacts], fault: Fault) -> Sequence[DeviceFacts]:
    """Find a fault's devices by UUID. A device's name has its minor number, which can change."""
    if not fault.device_key:
        return devices
    itself = [device for device in devices if fault.gpu and device.uuid == fault.gpu]
    return itself or [device for device in devices if fault.pci and device.pci == fault.pci]


def _rule(node: NodeFacts, device: DeviceFacts, taint: Taint, fault: Fault | None) -> Rule:
    identity = f"{node.uid}/{device.pool}/{device.name}/{spelled(taint)}"
    digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
    name = f"gpuvigil-{node.name.partition('.')[0][:63]}-{device.name}-{digest}"
    mark = owner_annotation.OwnerAnnotation(
        owner_annotation.VERSION, name, node.name, node.uid, (fault,) if fault else ()
    )
    return Rule(name, selector_of(device), taint, mark)
