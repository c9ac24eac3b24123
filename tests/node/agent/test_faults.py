"""Faults from the kernel log, NVML's events and polls, in the real agent."""

import json
import os
from pathlib import Path

import pytest

from gpuvigil.node.agent import checkpoint
from gpuvigil.node.state import StateFolder
from tests.support.nvml.machine import (
    GPU_IS_LOST,
    NOT_SUPPORTED,
    RECOVERY_ACTION,
    RECOVERY_EVENT,
    REMAP_FAILURE,
    UNAVAILABLE_EVENT,
    UNKNOWN,
)
from tests.support.waiting import eventually

# Users have this stored. It must open whole in every later release.
VERSION_1 = (
    b'{"version":1,"cursor":{"boot":"b","file":12,"position":345},"uuids":{"0000:3b:00":"GPU-1"},'
    b'"faults":[{"id":"f1","code":"xid","detail":"XID 119","time":89.5,"gpu":"GPU-1",'
    b'"pci":"0000:3b:00","xid":119,"boot":"b","load":"77","reset_asked":true}]}'
)


def told(running):
    uuids = running.machine.uuids
    return sorted((uuids.index(it["gpu"]), it["code"], it.get("xid")) for it in running.faults())


def notes(running):
    return [gpu_event["detail"] for gpu_event in running.report()["sightings"]]


def test_each_source_speaks_at_once_and_not_at_the_next_sample(machine, agent):
    running = agent(machine, "-c", "1h").ready()
    machine.set_field(1, RECOVERY_ACTION, 2)
    machine.send_event(1, kind=RECOVERY_EVENT)
    eventually(lambda: told(running) == [(1, "xid", None)])
    machine.set_field(2, REMAP_FAILURE, 1)
    machine.misbehave(GPU_IS_LOST, gpu=3)
    machine.log_xid(4, 119)
    expected = [
        (1, "xid", None),
        (2, "memory-failed", None),
        (3, "gpu-lost", None),
        (4, "xid", 119),
    ]
    eventually(lambda: told(running) == expected)


def test_events_and_lines_of_one_fault_are_one_fault(machine, agent):
    running = agent(machine).ready()
    machine.send_event(0, 48)
    machine.log_xid(0, 48)
    machine.log(*[f"NVRM: Xid (PCI:{machine.pci(0)}): 45, Ch 1 caused by previous Xid 48"] * 10_000)
    machine.log_xid(1, 79, "GPU has fallen off the bus.")
    machine.log(f"NVRM: GPU {machine.pci(1)}.0: GPU has fallen off the bus.")
    machine.send_event(1, kind=UNAVAILABLE_EVENT)
    machine.misbehave(GPU_IS_LOST, gpu=1)
    machine.log_xid(1, 43)
    eventually(lambda: len(notes(running)) == 2 and running.healths()[1] == "lost")
    assert told(running) == [(0, "xid", 48), (1, "xid", 79)]
    assert [running.own("xids_total", gpu="0", xid=it) for it in ("48", "45")] == [1, 10_000]
    assert running.rows("DCGM_FI_DEV_XID_ERRORS")[0][1] == 48
    assert running.log.count("\n") < 20


def test_a_harmless_xid_does_not_stick_and_stays_in_its_instance(machine, agent):
    fields = ("DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_XID_ERRORS", "DCGM_EXP_XID_ERRORS_COUNT")
    Path("xids.csv").write_text("".join(f"{field},gauge\n" for field in fields))
    machine.set(0, mig=2)
    running = agent(machine, "-f", "xids.csv", "-x", "4000").ready()

    def column(name):
        return [(labels.get("xid"), value) for labels, value in running.rows(name)[:3]]

    machine.send_event(0, 31, instance=8)
    eventually(lambda: column("DCGM_EXP_XID_ERRORS_COUNT") == [(None, 0), ("31", 1), (None, 0)])
    assert [value for _, value in column("DCGM_FI_DEV_XID_ERRORS")] == [0, 31, 0]
    assert running.report()["sightings"][0]["instances"] == [machine.mig_uuid(0, 1)]
    eventually(lambda: not any(value for _, value in column("DCGM_FI_DEV_XID_ERRORS")))
    assert running.faults() == []


def test_the_driver_has_the_last_word(machine, agent):
    machine.set_field(1, RECOVERY_ACTION, -NOT_SUPPORTED)
    running = agent(machine, "--fatal-xids=13", env={"ADDITIONAL_XIDS_TO_IGNORE": "48, x,"}).ready()
    for gpu, code in enumerate((182, 182, 43, 48, 13, 162)):
        machine.log_xid(gpu, code)
    machine.send_event(6, 145)
    machine.log_xid(6, 145, "RLW_RXPIPE Nonfatal XC0 i0 Link 13")
    eventually(lambda: len(notes(running)) == 5)
    machine.set_field(2, RECOVERY_ACTION, 1)
    eventually(lambda: told(running) == [(1, "xid", 182), (2, "xid", 43), (4, "xid", 13)])


def test_old_lines_are_notes_unless_the_gpu_confirms_them(machine, agent):
    for gpu, code in enumerate((79, 119, 79)):
        machine.log_xid(gpu, code)
    machine.set_field(1, RECOVERY_ACTION, 1)
    machine.misbehave(GPU_IS_LOST, gpu=2)
    running = agent(machine).ready(7)
    running.sample()
    assert [(it["pci"], it["xid"]) for it in running.faults()] == [
        (machine.pci(1), 119),
        (machine.pci(2), 79),
    ]
    assert "before the agent's first start, XID 79" in notes(running)[0]


def test_a_restart_neither_forgets_nor_repeats_nor_misses(machine, agent):
    machine.log_xid(7, 79)
    running = agent(machine).ready()
    machine.log_xid(0, 119)
    (first,) = eventually(running.faults)
    running.stop()
    machine.log_xid(1, 48)
    machine.misbehave(GPU_IS_LOST, gpu=2)
    running.start()
    running.ready(7)
    assert told(running) == [(0, "xid", 119), (1, "xid", 48), (2, "gpu-lost", None)]
    assert running.faults()[0] == first

    machine.kernel_log.rename(machine.root / "kern.log.1")
    machine.log_xid(3, 62)
    eventually(lambda: (3, "xid", 62) in told(running))

    running.stop()
    machine.log_xid(4, 79)
    machine.reboot()
    machine.misbehave(None, gpu=2)
    running.start()
    running.ready().sample()
    assert running.faults() == []
    assert {it["proof"] for it in running.report()["faults"]} == {"the node has rebooted"}


def test_a_gpu_that_waits_for_a_reset_is_not_held(machine, agent):
    running = agent(machine, "-c", "1500").ready()
    machine.set_field(0, RECOVERY_ACTION, 1)
    machine.log_xid(0, 119)
    eventually(lambda: running.faults() and running.faults()[0].get("reset_asked"))
    eventually(lambda: not machine.holders())
    assert len(running.gpus()) == 8
    machine.set_field(0, RECOVERY_ACTION, 0)
    eventually(lambda: not running.faults())
    running.sample(1)
    sessions = machine.calls("init")
    running.sample(1)
    assert (machine.calls("init"), machine.in_use) == (sessions, True)


@pytest.mark.parametrize(
    ("power", "faults"), [("active", [(4, "gpu-lost", None)]), ("suspended", [])]
)
def test_a_gpu_that_the_bus_shows_to_be_gone(machine, agent, power, faults):
    running = agent(machine, "--deadline=500ms").ready()
    (machine.root / f"sys/bus/pci/devices/{machine.pci(4)}.0/power/runtime_status").write_text(
        power
    )
    machine.set_on_bus(4, False)
    machine.misbehave(UNKNOWN, gpu=4)
    running.sample(15)
    eventually(lambda: told(running) == faults)


def test_an_agent_that_lost_its_device_access_blames_no_gpu(machine, agent):
    running = agent(machine).ready()
    machine.misbehave(UNKNOWN)
    eventually(lambda: "may lack access" in running.log)
    assert running.faults() == []


def test_records_as_dev_kmsg_gives_them(machine, agent):
    os.mkfifo("kmsg")
    kmsg = os.open("kmsg", os.O_RDWR)

    def write(sequence, gpu, priority=4):
        os.write(
            kmsg, f"{priority},{sequence},99,-;NVRM: Xid (PCI:{machine.pci(gpu)}): 79, x\n".encode()
        )

    try:
        write(1, 0)
        running = agent(machine, "--kernel-log=kmsg").ready()
        write(2, 1, priority=12)
        write(3, 2)
        eventually(lambda: told(running) == [(2, "xid", 79)])
        running.stop()
        for sequence, gpu in ((1, 0), (3, 2), (4, 3)):
            write(sequence, gpu)
        running.start()
        eventually(lambda: told(running) == [(2, "xid", 79), (3, "xid", 79)])
        assert running.own("xids_total", pci=machine.pci(2)) is None
    finally:
        os.close(kmsg)


def test_a_harmless_xid_neither_renames_a_fault_nor_opens_a_session(machine, agent):
    machine.set_field(0, RECOVERY_ACTION, 1)
    running = agent(machine, "-c", "1h").ready()
    (fault,) = running.faults()
    eventually(lambda: not machine.holders())
    machine.log_xid(0, 43)
    machine.log(f"NVRM: GPU {machine.pci(0)}.0: RmInitAdapter failed! (0x22:0x56:894)")
    eventually(lambda: len(notes(running)) == 2)
    machine.log_xid(1, 182)
    eventually(lambda: len(notes(running)) == 3)
    assert (running.faults(), len(machine.calls("init"))) == ([fault], 2)
    machine.log_xid(0, 48)
    eventually(lambda: told(running) == [(0, "xid", 48)])


def test_a_line_in_a_text_log_is_no_proof_while_sysfs_knows_better(machine, agent):
    running = agent(machine).ready()
    machine.log_xid(0, 48)
    machine.log("NVRM: loading NVIDIA UNIX Open Kernel Module")
    eventually(running.faults)
    running.sample()
    assert told(running) == [(0, "xid", 48)]

    running.stop()
    machine.log_xid(2, 119)
    machine.unload_module()
    machine.load_module()
    machine.log("NVRM: loading NVIDIA UNIX Open Kernel Module")
    running.start()
    eventually(lambda: len(running.report()["faults"]) == 2 and not running.faults())

    running.stop()
    machine.reboot()
    machine.log("NVRM: loading NVIDIA UNIX Open Kernel Module")
    machine.log_xid(1, 62)
    running.start()
    eventually(lambda: told(running) == [(1, "xid", 62)])


def test_with_neither_events_nor_a_log_it_does_not_claim_to_see_xids(machine, agent):
    running = agent(machine, "--session=per-sample", "--kernel-log=none").ready()
    assert not any(gpu["monitored"] for gpu in running.report()["gpus"])
    assert running.rows("DCGM_FI_DEV_XID_ERRORS") == []
    assert "cannot read the kernel log" in running.log


def test_one_switch_turns_it_all_off(machine, agent):
    running = agent(machine, "--no-faults").ready()
    machine.log_xid(0, 79)
    machine.send_event(1, 48)
    machine.set_field(2, REMAP_FAILURE, 1)
    running.sample(3)
    report = running.report()
    assert (report["faults"], report["sightings"]) == ([], [])
    assert not any(gpu["monitored"] for gpu in report["gpus"])
    assert running.rows("DCGM_FI_DEV_XID_ERRORS") == []


def test_its_state_opens_whole_and_is_never_overwritten_unread(tmp_path):
    checkpoint_file, file = (
        checkpoint.CheckpointFile(StateFolder(tmp_path)),
        tmp_path / "agent.json",
    )
    file.write_bytes(VERSION_1)
    checkpoint_file.save(checkpoint_file.load())
    assert file.read_bytes() == VERSION_1
    for data in (VERSION_1[:-9], json.dumps({"version": 2}).encode()):
        file.write_bytes(data)
        checkpoint_file = checkpoint.CheckpointFile(StateFolder(tmp_path))
        assert (checkpoint_file.load(), "agent.json" in checkpoint_file.loss) == (
            checkpoint.AgentCheckpoint(1),
            True,
        )
        assert (tmp_path / "agent.json.unread").read_bytes() == data


def test_a_state_that_appears_after_a_fault_is_a_new_fault(machine, agent):
    running = agent(machine).ready()
    machine.log_xid(0, 79)
    (released,) = eventually(running.faults)
    running.sample(3)
    assert running.faults() == [released]
    machine.set_field(0, RECOVERY_ACTION, 2)
    (renewed,) = eventually(lambda: [it for it in running.faults() if it["id"] != released["id"]])
    running.sample(3)
    assert [(it["id"], it["xid"]) for it in running.faults()] == [(renewed["id"], 79)]


def test_each_unlisted_xid_before_one_poll_is_kept(machine, agent):
    running = agent(machine, "-c", "1h").ready()
    machine.set_field(0, RECOVERY_ACTION, 1)
    machine.log(*(f"NVRM: Xid (PCI:{machine.pci(0)}): {code}, a" for code in (250, 251)))
    (fault,) = eventually(lambda: [it for it in running.faults() if it.get("other_xids")])
    assert {fault["xid"], fault["other_xids"][0]["xid"]} == {250, 251}


def test_a_reboot_is_named_as_the_proof_though_it_loads_the_driver_too(machine, agent):
    running = agent(machine).ready()
    machine.log_xid(0, 79)
    eventually(running.faults)
    running.stop()
    machine.reboot()
    machine.log("NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.105.08")
    running.start()
    eventually(lambda: running.ready().faults() == [])
    assert [it["proof"] for it in running.report()["faults"]] == ["the node has rebooted"]
