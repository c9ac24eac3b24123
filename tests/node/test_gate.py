"""The gate, on the fake NVML. Its pauses pass on a clock of the test's own."""

import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuvigil.config.gate import GateConfig
from gpuvigil.config.host import HostConfig
from gpuvigil.core.model.agent_report import DriverState
from gpuvigil.core.model.driver_probe import NO_MODULE, DriverProbeResult
from gpuvigil.formats.smi import read_listing
from gpuvigil.node.driver import LIBRARY, library_under
from gpuvigil.node.driver_probe import DriverProbe
from gpuvigil.node.gate import wait_for_driver
from tests.support.command import GPUVIGIL, gpuvigil
from tests.support.kubernetes.images import image_with
from tests.support.kubernetes.operands import READY_FILE
from tests.support.nvml.machine import CRASH, GPU_IS_LOST, HANG, LIBRARIES, Machine
from tests.support.unkillable import unkillable
from tests.support.waiting import eventually

MISMATCH = DriverProbeResult(DriverState.MISMATCH, "mismatch")
NO_LIBRARY = DriverProbeResult(DriverState.NO_LIBRARY, "no library")
HUNG = DriverProbeResult(DriverState.HUNG, "hung")
LISTING = "GPU 0: NVIDIA L4 (UUID: GPU-0a1b)"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """With a ready file that is always there, and the library on the loader's path."""
    machine = Machine(tmp_path / "host")
    ready = machine.root / READY_FILE.lstrip("/")
    ready.parent.mkdir(parents=True)
    ready.touch()
    for name, value in {**machine.env, "LD_LIBRARY_PATH": machine.root / LIBRARIES}.items():
        monkeypatch.setenv(name, str(value))
    return machine


class Wait:
    """`events` happen, by the second, while the gate sleeps."""

    def __init__(self, attempt, events=(), **config):
        self.now, self.said, self._events = 0.0, [], dict(events)
        self.outcome = wait_for_driver(
            attempt, GateConfig(**config), self.said.append, lambda: self.now, self._sleep
        )

    def _sleep(self, seconds):
        assert self.now < 1000, "it waits for ever"
        self._events.pop(self.now, lambda: None)()
        self.now += seconds


def told(*tallies):
    """Return a probe that gives these results in turn, and then the last for ever."""
    left = list(tallies)
    return lambda _: left.pop(0) if len(left) > 1 else left[0]


def gate(machine, *args, **options):
    return gpuvigil("gate", "--host-root", machine.root, *args, **options)


def test_it_waits_through_each_fault_and_names_each_once(machine):
    def come_back_mismatched():
        assert machine.calls("load") == []
        machine.load_module("570.1")

    def match_with_no_gpus():
        machine.unload_module()
        machine.load_module()
        machine.set(count=0)

    machine.unload_module()
    events = {
        2: come_back_mismatched,
        4: match_with_no_gpus,
        6: lambda: machine.misbehave(CRASH),
        7: lambda: (machine.misbehave(None), machine.set(count=8)),
    }
    wait = Wait(DriverProbe(machine.root), events)

    assert (wait.outcome.is_open, wait.outcome.reason) == (True, "ready: NVML lists 8 GPUs")
    causes = ("module is not loaded", "version mismatch", "lists 0 GPUs", "status -11")
    assert all(cause in line for cause, line in zip(causes, wait.said, strict=True))
    assert machine.calls("modprobe") == []
    assert len(set(machine.calls("load"))) == 6
    assert not machine.in_use


def test_it_passes_within_two_seconds_of_the_drivers_return(machine):
    def work_done():
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime

    machine.unload_module()
    before = work_done()
    wait = Wait(DriverProbe(machine.root), {5: machine.load_module})
    assert wait.outcome.is_open
    # Measure the try's CPU time, because a busy machine stretches its real time.
    assert wait.now - 5 + work_done() - before < 2


def test_it_waits_while_nvml_hangs_and_leaves_no_process_behind(machine):
    def recover():
        assert machine.holders() == []
        machine.misbehave(None)
        deadlines.append(60)

    machine.misbehave(HANG)
    tries, deadlines = DriverProbe(machine.root), [1]
    wait = Wait(lambda _: tries(deadlines[-1]), {0: recover})
    assert wait.said == ["waiting: NVML does not answer in time"]
    assert wait.outcome.is_open


def test_no_try_starts_while_one_that_was_killed_is_still_blocked(machine):
    survivors = []
    tries = DriverProbe(machine.root, kill=survivors.append)
    machine.misbehave(HANG)
    tries(0.1)
    assert "still blocked" in tries(0.1).detail
    (survivor,) = survivors

    survivor.kill()
    survivor.wait()
    machine.misbehave(None)
    assert tries(60).gpus == 8


def test_a_try_that_has_its_answer_is_not_waited_for_though_it_cannot_end(machine):
    machine.misbehave(HANG, gpu=0)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(DriverProbe(machine.root), 150)
        with unkillable(*eventually(machine.holders)):
            assert answer.result(timeout=120).gpus == 7


def test_talos_keeps_the_library_under_usr_local(machine):
    folder = machine.install("talos/usr/local/glibc/usr/lib")
    assert library_under(machine.root / "talos").parent == folder


def test_an_unload_as_a_try_starts_does_not_bring_the_module_back(machine):
    machine.unload_module()
    census = [sys.executable, "-m", "gpuvigil.node.nvml.count_gpus", machine.root, LIBRARY, "1"]
    assert NO_MODULE.detail in subprocess.check_output(census, text=True)
    assert machine.calls("load") == []


@pytest.mark.parametrize(("fault", "words"), [(GPU_IS_LOST, "is lost"), (HANG, "does not answer")])
def test_one_broken_gpu_does_not_hold_back_the_other_seven(machine, fault, words):
    machine.misbehave(fault, gpu=0)
    result = gate(machine, "--timeout=1m")
    assert result.code == 0
    assert "but GPU 0" in result.out
    assert words in result.out


def test_a_count_holds_back_a_node_with_a_broken_gpu(machine):
    machine.misbehave(GPU_IS_LOST, gpu=3)
    wait = Wait(
        DriverProbe(machine.root, wanted=8), {0: lambda: machine.misbehave(None, 3)}, expect_gpus=8
    )
    assert "GPU 3 says" in wait.said[0]
    assert wait.said[0].endswith("8 GPUs must answer")
    assert wait.outcome.is_open
    assert gate(machine, "--expect-gpus=9", "--timeout=1ms").code == 1


def test_wsl2_has_a_device_in_place_of_the_module(machine):
    machine.unload_module()
    machine.set(wsl=1)
    (machine.root / "dev/dxg").touch()
    assert gate(machine, "--deadline=99d").code == 0


def test_a_container_without_the_library_is_given_up_at_once(machine):
    (machine.root / LIBRARIES / LIBRARY).unlink()
    (machine.root / LIBRARIES / LIBRARY).write_text("hides a real one from the loader")
    result = gate(machine)
    assert (result.code, result.err) == (1, "")
    assert "needs a new container" in result.out


def test_under_a_driver_root_the_library_is_waited_for(machine):
    tries = DriverProbe(machine.root, machine.root / "driver")
    events = {3: lambda: machine.install("driver/usr/lib64")}
    wait = Wait(tries, events, host=HostConfig(driver_root=machine.root))
    assert (wait.outcome.is_open, len(wait.said)) == (True, 1)
    assert gate(machine, "--driver-root", machine.root / "driver").code == 0


@pytest.mark.parametrize(
    ("tallies", "config", "is_open", "seconds"),
    [
        ([NO_MODULE], {"timeout": 2.5}, False, 2.5),
        ([NO_MODULE], {"timeout": 300, "give_way": True}, True, 300),
        ([NO_MODULE, NO_LIBRARY], {"timeout": 300, "give_way": True}, False, 1),
        ([NO_LIBRARY], {"timeout": 300, "give_way": True}, True, 0),
        ([*[NO_MODULE] * 200, MISMATCH], {"renew_after": 120}, False, 319),
        ([NO_MODULE], {"renew_after": 120, "timeout": 500}, False, 500),
        ([HUNG], {"renew_after": 120, "timeout": 500}, False, 500),
    ],
)
def test_when_the_wait_ends(tallies, config, is_open, seconds):
    wait = Wait(told(*tallies), **config)
    assert (wait.outcome.is_open, wait.now) == (is_open, seconds)
    assert tallies[-1].detail in wait.outcome.reason


def test_the_command_says_what_it_waits_for_and_why_it_ends(machine):
    machine.unload_module()
    result = gate(machine, "--timeout=1500ms")
    assert (result.code, result.out) == (1, f"not ready after 1.5s: {NO_MODULE.detail}\n")
    assert gate(machine, "--timeout=1ms", "--give-way").code == 0
    assert "needs --timeout" in gate(machine, "--give-way").err


def test_sigterm_ends_it_and_its_try(machine):
    machine.misbehave(HANG)
    command = [GPUVIGIL, "gate", "--host-root", machine.root]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(machine.holders)
        finally:
            process.send_signal(signal.SIGTERM)
    assert (process.returncode, machine.holders()) == (1, [])


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        (f"echo '{LISTING}'", 0, "lists 1 GPU"),
        (f"echo 'Unable to determine the device handle'; echo '{LISTING}'; exit 15", 0, "1 GPU"),
        ("echo 'No devices were found'; exit 6", 1, "exits with 6: No devices were found"),
        (None, 1, "no nvidia-smi in PATH"),
    ],
)
def test_through_nvidia_smi(machine, tmp_path, script, code, words):
    programs = {"nvidia-smi": f"#!/bin/sh\n{script}"} if script else {}
    result = gate(
        machine, "--nvidia-smi", "--timeout=1ms", env=image_with(tmp_path / "bin", **programs)
    )
    assert (result.code, machine.calls("load")) == (code, [])
    assert words in result.out


def test_nvidia_smi_under_a_root_gets_that_roots_library_and_waits_for_the_module(machine):
    image_with(machine.root / "usr/bin", **{"nvidia-smi": "#!/bin/sh\nexec sleep 60"})
    tries = DriverProbe(machine.root, machine.root, through_smi=True)
    assert tries(0.5).state is DriverState.HUNG
    (machine.root / "usr/bin/nvidia-smi").write_text(f"#!/bin/sh\necho '{LISTING}'")
    before = len(machine.calls("load"))
    assert tries(60).gpus == 1
    machine.unload_module()
    assert (tries(60), len(machine.calls("load"))) == (NO_MODULE, before + 1)


def test_real_listings_of_nvidia_smi(samples):
    counts = {"L-4gpu-mixed-models": 4, "L-mig-7": 1, "L-mig-old-uuid-r450": 3}
    files = list((samples / "nvidia-smi").iterdir())
    assert counts.keys() < {file.stem for file in files}
    for file in files:
        assert read_listing(file.read_text(), 0).gpus == counts.get(file.stem, 0), file.name
