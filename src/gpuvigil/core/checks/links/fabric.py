"""Finds a GPU that has not joined the NVSwitch fabric, and an NVSwitch with a fatal error."""

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    PASS,
    UNKNOWN,
    UNSUPPORTED,
    Check,
    Status,
    Verdict,
    Verdicts,
    fail,
)
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.text import listed

_NOT_SUPPORTED, _NOT_STARTED, _IN_PROGRESS, _COMPLETED, _FAILED = range(5)
_UNFINISHED = {_NOT_STARTED: "has not started", _IN_PROGRESS: "has not finished"}
# Each state has two bits in the health mask: 1 is true, 2 is false and 0 is unsupported.
_HEALTH = {
    0: "degraded bandwidth",
    2: "a route recovery",
    4: "an unhealthy route",
    6: "a recovery from an access timeout",
}


def _evaluate(node: NodeSample, _: Past) -> Verdicts:
    switches = {it.key: _judge_switch(it) for it in node.switches}
    return {gpu.key: _judge(gpu) for gpu in node.gpus} | switches


def _judge(gpu: Part) -> Verdict:
    status = gpu.values.get(signals.FABRIC_STATUS)
    # Some cards, such as the L40, report a registration that never starts.
    if status == _NOT_SUPPORTED or gpu.is_card:
        return UNSUPPORTED
    if status == _FAILED:
        return fail("its registration with the fabric has failed", signals.FABRIC_STATUS)
    if status in _UNFINISHED:
        evidence = f"its registration with the fabric {_UNFINISHED[int(status)]}"
        return Verdict(Status.STARTING, evidence, (signals.FABRIC_STATUS,))
    if status != _COMPLETED:
        return UNKNOWN
    mask = int(gpu.values.get(signals.FABRIC_HEALTH, 0))
    if states := [words for shift, words in _HEALTH.items() if mask >> shift & 3 == 1]:
        return Verdict(
            Status.NOTE, f"the fabric reports {listed(states)}", (signals.FABRIC_HEALTH,)
        )
    return PASS


def _judge_switch(switch: Part) -> Verdict:
    if (sxid := switch.values.get(signals.SWITCH_FATAL)) is None:
        return UNKNOWN
    if sxid <= 0:
        return PASS
    return fail(f"it reports the fatal SXid {sxid:.0f}", signals.SWITCH_FATAL, state=int(sxid))


def _remedy(_: Runbook, __: str) -> str:
    return remedies.for_hardware(
        "CUDA does not start on a GPU until it has joined the fabric. After a boot, that can take "
        "some minutes.",
        "Check that Fabric Manager runs, and that its version is the driver's. On a host, run "
        "`systemctl status nvidia-fabricmanager`. On Kubernetes, read the driver pod's log.",
        "If it runs, or after a fatal SXid, reboot the node when it is free.",
        "If that does not help, ask your vendor to check the NVSwitches.",
    )


CHECK = Check(
    name="fabric",
    severity=Severity.FAILED,
    when="fabric registration has failed or does not finish (a note while it may be starting), or "
    "an NVSwitch reports a fatal error",
    fix="check Fabric Manager, then reboot the node",
    remedy=_remedy,
    needs=(signals.FABRIC_STATUS, signals.FABRIC_HEALTH, signals.SWITCH_FATAL),
    evaluate=_evaluate,
    is_noisy=True,
)
