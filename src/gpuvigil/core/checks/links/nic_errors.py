"""Finds a network port that flaps, or on which errors grow.

Discards, timeouts and RNR retries are not used: congestion or another node causes them.
"""

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    UNKNOWN,
    Check,
    Verdicts,
)
from gpuvigil.core.checks.counters import Limit, judge_growth
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.monitoring import remedies

# One loss of the link may be a switch's reboot. The rates are NVSentinel's.
_LIMITS = (
    Limit(signals.LINK_DOWNED, "losses of the link", in_window=2, sticks_at=255),
    # It still shows flaps when the counter above is at its maximum.
    Limit(signals.PORT_UP, "returns of the link", in_window=2),
    Limit(signals.CARRIER_CHANGES, "carrier changes", in_window=4),
    Limit(signals.LINK_RECOVERIES, "link recoveries", per_minute=5, sticks_at=255),
    Limit(signals.SYMBOL_ERRORS, "symbol errors", in_window=20, sticks_at=65_535),
    Limit(signals.RECEIVE_ERRORS, "receive errors", per_minute=600, sticks_at=65_535),
    Limit(signals.INTEGRITY_ERRORS, "link integrity errors", in_window=1, sticks_at=15),
    Limit(signals.OVERRUNS, "buffer overruns", in_window=1, sticks_at=15),
)
_COUNTERS = tuple(it.signal for it in _LIMITS)


def _evaluate(node: NodeSample, past: Past) -> Verdicts:
    ports = node.ports or ()
    return {it.key: UNKNOWN if past.is_booting else judge_growth(it, past, _LIMITS) for it in ports}


def _remedy(_: Runbook, __: str) -> str:
    return remedies.for_hardware(
        "The cause is usually the cable or a transceiver.",
        "Reseat and clean both ends of the port's cable.",
        "If the errors go on, replace the cable and its transceivers.",
        "If many nodes show this at the same time, check their switch.",
    )


CHECK = Check(
    name="nic-errors",
    severity=Severity.DEGRADED,
    when="a port flaps, or its error counters grow",
    fix="reseat or replace the port's cable",
    remedy=_remedy,
    needs=_COUNTERS,
    evaluate=_evaluate,
    counters=_COUNTERS,
)
