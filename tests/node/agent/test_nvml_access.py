"""An open NVML session blocks a driver upgrade, a MIG change and a reset."""

import shutil

import pytest

from gpuvigil.core.model.agent_report import DriverState
from gpuvigil.node.agent.nvml_access import NvmlAccess
from gpuvigil.node.state import StateFolder
from tests.support.command import audit, gpuvigil
from tests.support.nvml.machine import HANG, LIBRARIES, Machine
from tests.support.unkillable import unkillable
from tests.support.waiting import eventually


def operator_machine(root):
    machine = Machine(root, gpus=2, installed=False)
    machine.install(f"run/nvidia/driver/{LIBRARIES}")
    ready_file = machine.root / "run/nvidia/validations/.driver-ctr-ready"
    ready_file.parent.mkdir()
    ready_file.touch()
    return machine, ready_file


def test_pause_returns_only_once_the_agent_has_let_go(machine, agent):
    running = agent(machine).ready()
    assert machine.in_use
    assert gpuvigil("pause", f"--state-dir={running.state}").code == 0
    assert (machine.holders(), machine.in_use) == ([], False)
    assert machine.calls("shutdown") == machine.calls("init")
    assert "DCGM_FI_" not in running.text()
    paused = audit(running.target)
    assert (paused.code, paused.report["nodes"][0]["state"]) == (3, "paused")

    running.stop()
    running.start()
    eventually(lambda: running.driver() == "paused")
    assert len(machine.calls("load")) == 1
    assert gpuvigil("resume", f"--state-dir={running.state}").code == 0
    running.ready()


def test_a_pause_ends_a_hanging_worker_and_expires(machine, agent):
    running = agent(machine, "--deadline=1h").ready()
    machine.misbehave(HANG)
    hung = eventually(lambda: machine.calls("hang"))
    assert gpuvigil("pause", f"--state-dir={running.state}", "--duration=6s").code == 0
    assert not set(hung) & set(machine.holders())
    machine.misbehave(None)
    running.ready()


def test_pause_fails_while_a_worker_is_stuck(machine, agent):
    running = agent(machine).ready()
    with unkillable(*machine.holders()):
        result = gpuvigil("pause", f"--state-dir={running.state}", "--timeout=1s")
    assert result.code == 1
    assert "still has NVML loaded" in result.err


def test_a_pause_that_reaches_no_agent_says_so():
    for _ in range(2):
        astray = gpuvigil("pause", "--state-dir=elsewhere")
        assert (astray.code, astray.out, "No agent has used" in astray.err) == (3, "", True)


def test_sigterm_closes_the_session(machine, agent):
    running = agent(machine).ready()
    assert running.stop() == 0
    assert machine.holders() == []
    assert machine.calls("shutdown") == machine.calls("init")


@pytest.mark.parametrize("how", [None, HANG])
def test_no_worker_outlives_a_killed_server(machine, agent, how):
    running = agent(machine, "--deadline=1h").ready()
    machine.misbehave(how)
    eventually(lambda: how is None or machine.calls("hang"))
    running.process.kill()
    eventually(lambda: not machine.holders())


def test_it_steps_aside_for_the_driver_container(tmp_path, agent):
    machine, ready_file = operator_machine(tmp_path / "host")
    running = agent(machine).ready()
    ready_file.unlink()
    eventually(lambda: not machine.holders())
    assert running.report()["driver"]["detail"] == "the driver container is stopping"
    ready_file.touch()
    running.ready()

    shutil.rmtree(machine.root / "run/nvidia/driver")
    eventually(lambda: not machine.holders())
    machine.unload_module()
    machine.install(f"run/nvidia/driver/{LIBRARIES}", "590.44.01")
    machine.load_module("590.44.01")
    running.ready()


def test_a_ready_file_that_never_returns_does_not_blind_it(tmp_path):
    machine, ready_file = operator_machine(tmp_path / "host")
    times = iter([0, 119, 121])
    nvml_access = NvmlAccess(machine.root, StateFolder(tmp_path), lambda: next(times))
    assert (nvml_access.now().blocker, nvml_access.now().briefly) == (None, False)
    ready_file.unlink()
    assert nvml_access.now().blocker[0] is DriverState.PAUSED
    later = nvml_access.now()
    assert (later.blocker, later.briefly) == (None, True)


def test_a_session_for_each_sample(machine, agent):
    running = agent(machine, "--session=per-sample", "-c", "1h").ready()
    eventually(lambda: not machine.holders())
    assert running.gpus()[0].values["DCGM_FI_PROF_GR_ENGINE_ACTIVE"] == 0.51
    assert running.gpus()[0].values["DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL"] > 0
    assert machine.calls("shutdown") == machine.calls("init")
