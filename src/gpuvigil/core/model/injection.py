"""Names what the webhook adds to pods and claims, and recognises it in their specs."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpuvigil.core.model.findings import Code

GATE_CONTAINER = "gpuvigil-gate"
PROBE_MARKER = "gpuvigil-probe"
"""One word of the injected liveness probe's command."""
WEBHOOK_CONFIGURATION = "gpuvigil"
"""Once it is deleted, new pods start without the gate."""

TAINT_KEYS = {
    Code.XID: "gpu.nvidia.com/xid",
    Code.GPU_LOST: "gpu.nvidia.com/gpu-lost",
    Code.MEMORY_FAILED: "gpuvigil/memory-failed",
    Code.DRIVER_HUNG: "gpuvigil/driver-hung",
    Code.CHECK_FAILED: "gpuvigil/unhealthy",
}
TOLERATED_TAINTS = tuple(TAINT_KEYS.values())
TOLERATED_EFFECT = "NoSchedule"
"""Only this effect, so that an administrator's NoExecute taint still evicts."""


class Toleration(Struct, frozen=True):
    key: str = ""
    operator: str = "Equal"
    effect: str = ""


def untolerated(tolerations: Iterable[Toleration]) -> list[str]:
    """Return the keys of our taints that these tolerations do not cover."""
    covered = {
        it.key
        for it in tolerations
        if it.operator == "Exists" and it.effect in ("", TOLERATED_EFFECT)
    }
    return [key for key in TOLERATED_TAINTS if not covered & {key, ""}]


def has_gate(init_containers: Iterable[str]) -> bool:
    return GATE_CONTAINER in init_containers


def has_probe(liveness_command: Sequence[str]) -> bool:
    return PROBE_MARKER in liveness_command
