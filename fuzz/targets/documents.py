"""The JSON that we store, or are sent."""

import json

import msgspec

from fuzz.target import received, target
from gpuvigil.config.webhook import WebhookConfig
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.agent_report import (
    AgentReport,
    Driver,
    DriverState,
    Fault,
    GpuStatus,
    Health,
)
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.ledger import Actor, Attempt, Count, Ledger, Quarantine
from gpuvigil.core.model.restart_targets import Component, Role
from gpuvigil.formats.agent_report import read_report
from gpuvigil.formats.kubernetes.meta import MARK
from gpuvigil.formats.text import UnreadableError
from gpuvigil.platforms.kubernetes.actions import owner_annotation
from gpuvigil.storage.ledger_json import pack_evidence, read_ledger, unpack_evidence, write_ledger
from gpuvigil.webhook.review import answer

NOW = 1000.0
FAULT = Fault("f1", Code.XID, "XID 48", NOW, "GPU-a", "0000:3b:00", 48)
EVIDENCE = pack_evidence({"log": "no NVML"})
POD = Component(Role.EXPORTER, "pod", "uid")
ATTEMPT = Attempt("a", Actor.WATCH, "c", "f", NOW, (POD,), NOW, evidence=EVIDENCE)
LEDGER = Ledger(
    counts={"a": Count("m", 8)},
    attempts=(ATTEMPT,),
    quarantines={"a": Quarantine("m", NOW, (FAULT,))},
    quarantine_times={"GPU-a": (NOW,)},
)
GPU = GpuStatus("GPU-a", "0000:3b:00", Health.RESPONDING, 0)
REPORT = AgentReport(1, "a", "n", 1, NOW, "b", 1, 3, 8, Driver(DriverState.READY), (GPU,), (FAULT,))


def _review(group, kind, metadata, spec):
    request = {
        "uid": "1",
        "kind": {"group": group, "kind": kind},
        "operation": "CREATE",
        "object": {"metadata": metadata, "spec": spec},
    }
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}
    return json.dumps(review)


@target(write_ledger(LEDGER, NOW), '{"version":1,"released":{"a":1}}')
def ledger(data):
    """What we have read we can write, and read again with nothing lost that is still open."""
    try:
        before = read_ledger(received(data))
    except UnreadableError:
        return None
    for attempt in before.attempts:
        unpack_evidence(attempt.evidence)
    after = read_ledger(write_ledger(before, NOW))
    assert (after.open_attempts, after.quarantines) == (before.open_attempts, before.quarantines)
    return after


@target(msgspec.json.encode(REPORT))
def agent_report(data):
    try:
        report = read_report(data)
    except UnreadableError:
        return None
    assert read_report(msgspec.json.encode(report)) == report
    return report


@target(owner_annotation.annotation("rule", "a", "m", [FAULT])[MARK])
def mark(data):
    if found := owner_annotation.read_mark(received(data), "rule"):
        written = owner_annotation.annotation("rule", found.node, found.machine, found.faults)
        assert owner_annotation.read_mark(written[MARK], "rule") == found
    return found


@target(
    _review(
        "",
        "Pod",
        {"labels": {"app": "nvidia-dcgm-exporter"}},
        {
            "runtimeClassName": "nvidia",
            "containers": [{"name": "nvidia-dcgm-exporter", "args": ["-a", ":9400", "-c=5000"]}],
        },
    ),
    _review(
        "resource.k8s.io",
        "ResourceClaim",
        {"ownerReferences": [{"kind": "Pod", "name": "nvidia-dcgm-dra-x"}]},
        {"devices": {"requests": [{"deviceClassName": "gpu.nvidia.com", "adminAccess": True}]}},
    ),
)
def admission_review(data):
    try:
        response = json.loads(answer(data, WebhookConfig("image", "secret")))["response"]
    except InputError:
        return None
    assert response["allowed"] is True
    return response
