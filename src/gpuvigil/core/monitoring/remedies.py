"""Builds the steps of a remedy from the commands for one node."""

import re
import shlex

from msgspec.structs import replace

from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import Runbook

_STEP = re.compile(r" (?=\(\d\) )")
_COMMAND = re.compile(r"`([a-z][^`]* [^`]+)`")


def numbered(lead: str, runbook: Runbook, *steps: str) -> str:
    """Return `lead`, then the numbered steps. Empty steps are left out."""
    lines = (f"({number}) {step}" for number, step in enumerate(filter(None, steps), 1))
    return " ".join(filter(None, (lead, runbook.where, *lines)))


def with_step(remedy: str, step: str) -> str:
    return f"{remedy} ({len(step_lines(remedy))}) {step}"


def step_lines(remedy: str) -> list[str]:
    """Split a remedy into its lead and its numbered steps."""
    return _STEP.split(remedy)


def up_to_a_command(remedy: str) -> tuple[str, str | None]:
    """Return the remedy up to its first step that has a command, and that command."""
    lead, *steps = step_lines(remedy)
    for count, step in enumerate(steps, 1):
        if command := _COMMAND.search(step):
            return " ".join((lead, *steps[:count])), command[1]
    command = _COMMAND.search(remedy)
    return remedy, command[1] if command else None


def restart(runbook: Runbook, lead: str = "") -> str:
    """Restart the exporter, and the hostengine only if that does not help."""
    read_log = f"Read the exporter's log, since a restart may delete it: `{runbook.exporter_log}`"
    return numbered(lead, runbook, read_log, *_exporter_first(runbook))


def ordered_restart(runbook: Runbook, lead: str = "Do these steps in this order.") -> str:
    """Restart the hostengine, then the exporter, which keeps the GPU list from its start."""
    return numbered(lead, runbook, _check_driver(runbook), *_hostengine_first(runbook))


def careful_restart(runbook: Runbook, hostengine_first: bool = False) -> str:
    """Restart on a node where only some GPUs have no metrics."""
    return numbered(
        "A GPU may be broken, and then the exporter may not start again. If step 1 lists fewer "
        "GPUs than the node should have, skip the other steps and look for the cause: "
        f"`{runbook.list_xids}`.",
        runbook,
        _check_driver(runbook),
        *(_hostengine_first if hostengine_first else _exporter_first)(runbook),
    )


def after_xid(runbook: Runbook) -> str:
    return ordered_restart(
        runbook,
        "A GPU may be hung or lost. After some XIDs, such as 119, DCGM also stops reading the "
        "GPUs until it is restarted. If step 1 hangs or lacks a GPU, skip the other steps: drain "
        "the node and reboot it.",
    )


def reboot(runbook: Runbook, lead: str) -> str:
    return _for_gpu(lead, runbook, *runbook.reboot_steps)


def reset_gpu(runbook: Runbook, gpu: str, lead: str = "Reset the GPU, or reboot the node.") -> str:
    return _for_gpu(
        lead,
        runbook,
        runbook.stop_work,
        "Stop the programs that keep the GPU open: the hostengine, dcgm-exporter, the device "
        "plugin or DRA plugin, and nvidia-persistenced. The gpuvigil agent can keep running. If "
        "you cannot stop them, reboot the node instead.",
        f"Reset the GPU on the node: `{runbook.nvidia_smi} --gpu-reset -i {shlex.quote(gpu)}`",
        "Start those programs again.",
    )


def for_hardware(lead: str, *steps: str) -> str:
    return numbered(lead, _without_where(Runbook()), *steps)


def query(runbook: Runbook, gpu: str, sections: str) -> str:
    """Return the command that shows these sections of `nvidia-smi -q`, between backticks."""
    return f"`{runbook.nvidia_smi} -q -d {sections} -i {shlex.quote(gpu)}`"


def after_failed_reboot(runbook: Runbook) -> str:
    return numbered(
        "The node has rebooted, but the GPU is not healthy. Another normal reboot will not help.",
        _without_where(runbook),
        f"If the node is still starting, wait. Then list its GPUs: `{runbook.ask_driver}`",
        "If the GPU is missing or fails, switch the node's power off and on.",
        "If that does not help, ask your vendor to check or replace the GPU.",
    )


def _for_gpu(lead: str, runbook: Runbook, *steps: str) -> str:
    return numbered(lead, _without_where(runbook), *steps, runbook.return_to_service)


def _without_where(runbook: Runbook) -> Runbook:
    """`where` is about the exporter, so steps for a GPU do not show it."""
    return replace(runbook, where="")


def _check_driver(runbook: Runbook) -> str:
    return f"Check that the driver lists the GPUs: `{runbook.ask_driver}`"


def _hostengine_first(runbook: Runbook) -> list[str]:
    exporter = f"Restart the exporter: `{runbook.restart_exporter}`"
    if not runbook.restart_hostengine:
        return [exporter]
    return [
        f"Restart the hostengine: `{runbook.restart_hostengine}`",
        f"Wait until it lists the GPUs: `{runbook.ask_hostengine}`",
        exporter,
    ]


def _exporter_first(runbook: Runbook) -> list[str]:
    steps = [f"Restart the exporter: `{runbook.restart_exporter}`"]
    if runbook.restart_hostengine:
        steps.append(
            f"If that does not help, restart the hostengine: `{runbook.restart_hostengine}`. "
            "Then restart the exporter again."
        )
    return steps


def for_failure(code: Code, runbook: Runbook) -> str:
    """Return the usual remedy for a scrape that gave no page."""
    match code:
        case Code.EXPORTER_DOWN:
            lead = "If the address and the port are right, restart the exporter."
            if runbook.restart_exporter == Runbook().restart_exporter:
                lead += (
                    " If the exporter is gpuvigil's agent, use the unit gpuvigil-agent in these "
                    "commands."
                )
            return restart(runbook, lead)
        case Code.EXPORTER_HUNG:
            return restart(
                runbook,
                "If the exporter is only slow, audit again with a longer `--timeout`. If "
                f"`{runbook.ask_driver}` hangs too, the driver is stuck: drain and reboot the "
                "node. Otherwise restart the exporter.",
            )
        case Code.NO_ACCESS:
            return (
                "Check DNS, routing and firewalls between this host and the exporter, or run "
                "gpuvigil on a host that can reach it. The exporter itself may be fine."
            )
        case _:
            return (
                "This address does not serve dcgm-exporter's metrics. Give the exporter's "
                "address, which is usually http://HOST:9400/metrics."
            )
