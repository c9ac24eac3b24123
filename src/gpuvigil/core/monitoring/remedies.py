"""What to do about each finding, in the order in which to do it."""

from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import Runbook


def numbered(lead: str, runbook: Runbook, *steps: str) -> str:
    """The steps, after a lead that may set a condition on them."""
    numbered_steps = (f"({number}) {step}" for number, step in enumerate(steps, 1))
    return " ".join(filter(None, (lead, runbook.where, *numbered_steps)))


def ordered_restart(runbook: Runbook, lead: str = "The order matters.") -> str:
    """The whole ordered restart. An exporter keeps the list of GPUs that it first got."""
    steps = [f"Check that the driver lists the GPUs: `{runbook.ask_driver}`"]
    if runbook.restart_hostengine:
        steps += [
            f"Restart the hostengine: `{runbook.restart_hostengine}`",
            f"Wait until it lists the GPUs: `{runbook.ask_hostengine}`",
        ]
    return numbered(lead, runbook, *steps, f"Restart the exporter: `{runbook.restart_exporter}`")


def careful_restart(runbook: Runbook) -> str:
    """For a node where only some GPUs are dark."""
    return ordered_restart(
        runbook,
        "A GPU may be dead, and then a new exporter may not start at all. If step 1 does not list "
        "every GPU, stop there: drain the node and look for Xid lines in its kernel log.",
    )


def after_xid(runbook: Runbook) -> str:
    return ordered_restart(
        runbook,
        "After an XID 119, DCGM stops asking the driver until it is restarted. A GPU may be hung: "
        "if step 1 hangs or lacks a GPU, restart nothing, but drain the node and reboot it.",
    )


def restart(runbook: Runbook, lead: str = "") -> str:
    steps = [
        f"Read and keep the exporter's log: `{runbook.exporter_log}`",
        f"Restart the exporter: `{runbook.restart_exporter}`",
    ]
    if runbook.restart_hostengine:
        steps.append(
            f"If that does not help, restart the hostengine, `{runbook.restart_hostengine}`, "
            "and then the exporter again."
        )
    return numbered(lead, runbook, *steps)


def for_failure(code: Code, runbook: Runbook) -> str:
    """The usual remedy for a scrape that gave no page."""
    match code:
        case Code.EXPORTER_DOWN:
            return restart(runbook, "If the address and the port are right, restart it.")
        case Code.EXPORTER_HUNG:
            return restart(
                runbook,
                "If it is only slow, audit again with a longer `--timeout`. If "
                f"`{runbook.ask_driver}` hangs too, the driver is stuck: drain and reboot the "
                "node. Otherwise restart it.",
            )
        case Code.NO_ACCESS:
            return (
                "Check the name, the route and any firewall from here to the exporter, or audit "
                "from a host that reaches it. The exporter itself may be fine."
            )
        case _:
            return "Give dcgm-exporter's own page, whole. It is usually at port 9400, /metrics."
