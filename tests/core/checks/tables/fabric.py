from gpuvigil.core.checks import signals as s
from gpuvigil.core.checks.sample import Part
from tests.support.checks import QUIET, SKIPPED, State, case

IN_PROGRESS = {s.FABRIC_STATUS: 2}


def switch(sxid):
    return {"switches": (Part("nvswitch2", "NVSwitch 2", "nvswitch2", "", {s.SWITCH_FATAL: sxid}),)}


CASES = [
    case("it has failed", "has failed", State({s.FABRIC_STATUS: 4})),
    case("it does not finish", "has not finished", State(IN_PROGRESS, minutes=11)),
    case(
        "it never starts",
        "has not started",
        State(each={s.FABRIC_STATUS: 1}, minutes=11),
        results=4,
    ),
    case(
        "it is starting",
        "has not finished",
        State(IN_PROGRESS, reboot=True, minutes=9),
        severity="note",
    ),
    case(
        "each boot gets its own time",
        "has not finished",
        State(IN_PROGRESS, minutes=9),
        State(IN_PROGRESS, reboot=True, minutes=9),
        severity="note",
    ),
    case(
        "an NVSwitch",
        "NVSwitch 2: it reports the fatal SXid 20034",
        State(sample=switch(20034)),
        severity="failed",
    ),
    case("an NVSwitch after a reboot", QUIET, State(sample=switch(20034)), State(sample=switch(0))),
    case(
        "an unhealthy route", "an unhealthy route", State({s.FABRIC_HEALTH: 0x9A}), severity="note"
    ),
    case("it finishes after a boot", QUIET, State(IN_PROGRESS, reboot=True, minutes=5), State()),
    case("a healthy mask is not 0", QUIET, State(each={s.FABRIC_HEALTH: 0xAA})),
    case("no NVSwitch", SKIPPED, State(each={s.FABRIC_STATUS: 0})),
    case("an L40", SKIPPED, State(each={s.FABRIC_STATUS: 1}, model="NVIDIA L40S", minutes=30)),
    case("an old driver", SKIPPED, State(each={s.FABRIC_STATUS: 6}, minutes=30)),
]
