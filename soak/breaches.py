"""The ways in which a watch can fail the soak."""

from enum import StrEnum


class Breach(StrEnum):
    MISSED = "faults missed"
    UNMENDED = "repairs, marks or lifts left undone"
    GREEN = "green reports over a fault"
    FALSE_ALARM = "false alarms"
    WRONG_ACTION = "wrong actions"
    OVERRUN = "budget overruns"
    LOOP = "steps repeated"
    SLOW = "remediations that the watch has delayed"
