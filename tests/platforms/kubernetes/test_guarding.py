import pytest

from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.injection import GATE_CONTAINER, PROBE_MARKER
from tests.support.kubernetes import manifests
from tests.support.kubernetes.facts import node_of, pod

GATE = [{"name": GATE_CONTAINER, "image": "gpuvigil:1"}]
PROBE = {"livenessProbe": {"exec": {"command": ["bash", "-c", "true", PROBE_MARKER]}}}
ENGINE = {"labels": {"app": "nvidia-dcgm"}, "container": {"name": "nvidia-dcgm-ctr", **PROBE}}


def held(state, **more):
    waiting = pod(status=manifests.waiting("PodInitializing"), initContainers=GATE, **more)
    waiting["status"] |= {
        "phase": "Pending",
        "initContainerStatuses": [{"name": GATE_CONTAINER, **state}],
    }
    return waiting


@pytest.mark.parametrize(
    ("gate", "probe", "lacks"),
    [
        (GATE, PROBE, []),
        ([], PROBE, ["gate,"]),
        (GATE, {}, ["probe,"]),
        ([], {}, ["gate and probe,"]),
    ],
)
def test_unguarded_is_judged_from_the_spec(gate, probe, lacks):
    exporter = pod(container=manifests.exporter_container(**probe), initContainers=gate)
    node = node_of(exporter, pod(**ENGINE, initContainers=GATE), unguarded=True)
    assert [it.code for it in node.findings] == [Code.UNGUARDED] * len(lacks)
    assert all(
        f"has no gpuvigil {what}" in it.evidence
        for what, it in zip(lacks, node.findings, strict=True)
    )


def test_a_pod_that_the_gate_holds_says_so_with_the_way_out():
    said = {"exitCode": 1, "message": "waiting: a\nNVML lists 0 GPUs\n"}
    node = node_of(held(manifests.waiting("CrashLoopBackOff", 3, said)))
    (cause,), missing = node.suspects, node.findings[0]
    assert (cause.code, missing.code) == (Code.DRIVER_NOT_READY, Code.EXPORTER_MISSING)
    assert cause.evidence.endswith("waits in the gpuvigil gate, which last said: NVML lists 0 GPUs")
    assert "-c gpuvigil-gate`" in cause.remedy
    assert "delete mutatingwebhookconfiguration gpuvigil" in missing.remedy


def test_a_gate_that_cannot_be_pulled_is_not_blamed_on_the_driver():
    stuck = manifests.waiting("ImagePullBackOff")
    own, engines = node_of(held(stuck)), node_of(pod(), held(stuck, **ENGINE))
    assert own.suspects == ()
    for finding in (own.findings[0], *engines.suspects):
        assert finding.code is Code.EXPORTER_MISSING
        assert (
            "cannot pull gpuvigil:1, the image of the gpuvigil gate (ImagePullBackOff)"
            in finding.evidence
        )
        assert "delete mutatingwebhookconfiguration gpuvigil" in finding.remedy
    assert len(engines.suspects) == 1
