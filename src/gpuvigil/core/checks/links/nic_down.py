"""Finds an InfiniBand or RoCE port that is gone, down or slow.

Ports of one node are not compared with each other: some have no cable, and their speeds differ.
"""

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    PASS,
    UNKNOWN,
    UNSUPPORTED,
    Check,
    Comparison,
    Status,
    Usual,
    Verdict,
    Verdicts,
    fail,
)
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.check_report import PartName, Severity, Trait, Traits
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.monitoring import remedies


def _evaluate(node: NodeSample, past: Past) -> Verdicts:
    if node.ports is None:
        return {}
    verdicts = {port.key: _judge(port, past) for port in node.ports}
    for slot, before in past.baseline.best.get(signals.PORT_RATE, {}).items():
        if slot not in verdicts:
            is_unsure = past.is_booting or slot.partition("/")[0] in node.hidden_nics
            gone = fail(f"it is gone; it was up at {before} Gb/s", signals.PORT_RATE, state=0)
            verdicts[slot] = UNKNOWN if is_unsure else gone
    return verdicts


def _judge(port: Part, past: Past) -> Verdict:
    if (rate := port.values.get(signals.PORT_RATE)) is None:
        return UNKNOWN
    if rate >= (before := past.best(port, signals.PORT_RATE)):
        return PASS if rate else UNSUPPORTED
    if past.is_booting:
        return UNKNOWN
    if not rate and port.values.get(signals.PORT_UP):
        evidence = "its link is up, but the port is not active: the subnet manager may be down"
        return Verdict(Status.NOTE, evidence, (signals.PORT_RATE,))
    evidence = f"{_told(int(rate))}; it was up at {before} Gb/s"
    return fail(evidence, signals.PORT_RATE, state=int(rate))


def _told(rate: int) -> str:
    return f"it runs at {rate} Gb/s" if rate else "it is down"


def _traits(node: NodeSample, past: Past) -> Traits:
    ports = node.ports or ()
    is_unsure = node.hidden_nics or any(signals.PORT_RATE not in it.values for it in ports)
    if past.is_booting or is_unsure:
        return {}
    return {
        f"{it.label}|{it.model}": Trait(int(it.values[signals.PORT_RATE]), it.name) for it in ports
    }


def _compare(own: Traits, usual: Usual) -> dict[PartName, Verdict]:
    rates = {label: it.value for label, it in own.items() if isinstance(it.value, int)}
    due = {label: it for label, it in usual.items() if isinstance(it, int)}
    # Like nodes have the same GPUs, but they may be built with other NICs, or cabled another way.
    has_the_same_nics = rates.keys() <= due.keys() and 2 * len(rates) > len(due)
    verdicts = {
        own[label].part: PASS for label, it in rates.items() if it >= due.get(label, it + 1)
    }
    if not has_the_same_nics or sum(rates.values()) >= sum(due.values()):
        return verdicts
    for label, rate in due.items():
        if rates.get(label, 0) < rate:
            name = label.partition("|")[0]
            part, told = PartName(name, name), "it is missing"
            if label in rates:
                part, told = own[label].part, _told(rates[label])
            evidence = f"{told}; on like nodes it is up at {rate} Gb/s"
            verdicts[part] = fail(evidence, state=rates.get(label, 0))
    return verdicts


def _remedy(runbook: Runbook, _: str) -> str:
    return remedies.for_hardware(
        "Jobs that use several nodes will be slow, or will fail.",
        f"See the ports on the node: `{runbook.as_root} ibstat`",
        "If the port is down or slow, check its cable, its transceivers and the switch's port.",
        "If it is gone, power cycle the node. If it stays gone, have the NIC replaced.",
    )


CHECK = Check(
    name="nic-down",
    severity=Severity.DEGRADED,
    when="an InfiniBand or RoCE port is gone, down or slow that was up, or that like nodes have up",
    fix="check the port's cable, its transceivers and its NIC",
    remedy=_remedy,
    needs=(signals.PORT_RATE, signals.PORT_UP),
    evaluate=_evaluate,
    comparison=Comparison(_traits, _compare),
    is_noisy=True,
    remembers={signals.PORT_RATE: max},
)
