from dataclasses import replace

import pytest

from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Exporter, Node
from gpuvigil.core.model.scrape import ROW_REMAP_FAILURE
from gpuvigil.core.monitoring import causes
from gpuvigil.core.monitoring.causes import HostengineStatus
from gpuvigil.formats.logs.dcgm_log import exporter_log_match, hostengine_log_match
from gpuvigil.sim.gpu import gpus_of
from tests.support.virtual import exporter, run

UNREACHED = HostengineStatus(None, "out of reach")
NO_NVML = 'msg="Not collecting GPU metrics; error: NVML doesn\'t exist on this system."'
GPUS = gpus_of("a")


@pytest.mark.parametrize(
    ("hostengine", "log_match", "first", "words"),
    [
        (HostengineStatus(0, "it lists 0"), None, Code.HOSTENGINE_BLIND, "it lists 0"),
        (
            HostengineStatus(8, ""),
            hostengine_log_match(NO_NVML, "e"),
            Code.EXPORTER_EMPTY,
            "started without GPUs and does not",
        ),
        (UNREACHED, None, Code.EXPORTER_EMPTY, "it is not known"),
        (
            UNREACHED,
            hostengine_log_match(
                "nvidia driver modules are not yet loaded, invoking runc directly", "e"
            ),
            Code.HOSTENGINE_BLIND,
            "invoking runc directly",
        ),
        (UNREACHED, exporter_log_match(NO_NVML, "x", True), Code.HOSTENGINE_BLIND, "doesn't exist"),
        (
            UNREACHED,
            exporter_log_match(NO_NVML, "x", False),
            Code.EXPORTER_EMPTY,
            "started without",
        ),
        (
            UNREACHED,
            exporter_log_match('msg="Registry built successfully" collector_count=1', "x", True),
            Code.EXPORTER_EMPTY,
            "collector_count=1",
        ),
        (
            UNREACHED,
            hostengine_log_match("Failed to initialize NVML: Driver/library version mismatch", "e"),
            Code.DRIVER_NOT_READY,
            "version mismatch",
        ),
    ],
)
def test_the_first_broken_link_leads(hostengine, log_match, first, words):
    finding = run(
        lambda _: b"", diagnostics=causes.Diagnostics(hostengine, log_match)
    ).node.findings[0]
    assert finding.code == first
    assert words in finding.evidence
    assert "Restart the exporter" in finding.remedy


def test_a_healthy_log_is_no_clue():
    log = 'Not collecting NvSwitch metrics\nmsg="Registry built successfully" collector_count=12'
    assert hostengine_log_match(log, "e") is None


def test_no_restart_is_advised_beside_a_faulty_gpu():
    gpus = [replace(GPUS[0], overrides=((ROW_REMAP_FAILURE, 1),)), *GPUS[1:7]]
    silent = causes.Diagnostics(HostengineStatus(0, "it is silent"))
    failed, *rest = run(exporter(gpus), diagnostics=silent).node.findings
    assert failed.code == Code.MEMORY_FAILED
    assert [it.code for it in rest] == [Code.HOSTENGINE_BLIND, Code.GPU_MISSING]
    assert all(it.remedy.startswith("First fix this node's finding memory-failed") for it in rest)


def test_live_data_beats_an_old_log_line():
    old = causes.Diagnostics(UNREACHED, hostengine_log_match("Cannot init NVML library", "e"))
    (finding,) = run(exporter(GPUS[:7]), diagnostics=old).node.findings
    assert finding.remedy.startswith("A GPU may be broken")


@pytest.mark.parametrize(
    ("status", "dark_state"),
    [
        ({"starting": "it is"}, "paused"),
        ({"suspects": (Finding(Code.DRIVER_NOT_READY, "", ""),)}, "blind"),
    ],
)
def test_data_beats_status(status, dark_state):
    nodes = [Node("a", Exporter("a"), 8, **status)]
    assert run({"a": exporter(GPUS)}, nodes=nodes).node.state == "ok"
    assert run({"a": lambda _: b""}, nodes=nodes).node.state == dark_state
