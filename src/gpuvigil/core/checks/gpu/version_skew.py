"""Finds a node whose driver or VBIOS differs from that of most like nodes."""

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    PASS,
    Check,
    Comparison,
    Usual,
    Verdict,
    fail,
)
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample
from gpuvigil.core.model.check_report import PartName, Severity, Trait, Traits
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.monitoring import remedies


def _traits(node: NodeSample, _: Past) -> Traits:
    versions = {"driver": node.driver, "VBIOS": node.vbios if node.has_all_gpus else ""}
    return {name: Trait(version) for name, version in versions.items() if version}


def _compare(own: Traits, usual: Usual) -> dict[PartName, Verdict]:
    unlike = [
        f"its {name} is {trait.value}; most like nodes have {usual[name]}"
        for name, trait in own.items()
        if usual.get(name, trait.value) != trait.value
    ]
    return {PartName(): fail("; ".join(unlike)) if unlike else PASS}


def _remedy(runbook: Runbook, _: str) -> str:
    return remedies.for_hardware(
        "This is normal during an upgrade, and after a board was replaced.",
        f"See the versions on the node: `{runbook.nvidia_smi} "
        "--query-gpu=driver_version,vbios_version --format=csv`",
        "If the difference is not intended, upgrade the node.",
    )


CHECK = Check(
    name="version-skew",
    severity=Severity.NOTE,
    when="a node's driver or VBIOS differs from that of most like nodes",
    fix="upgrade the node, if the difference is not intended",
    remedy=_remedy,
    needs=(signals.DRIVER_VERSION, signals.VBIOS_VERSION),
    evaluate=lambda _, __: {},
    comparison=Comparison(_traits, _compare, waits_for_upgrades=True),
)
