"""The agent loses no fault, and reports where it may have lost one."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

from gpuvigil.node.agent.text_log import TextLog
from tests.support.command import audit, gpuvigil, problems
from tests.support.nvml.machine import GPU_IS_LOST
from tests.support.waiting import eventually


def causes(running):
    return sorted(it["cause"] for it in running.report()["unknowns"])


def xids(running):
    return sorted(it["xid"] for it in running.faults())


def append(path, text):
    with Path(path).open("a") as file:
        file.write(text)


def renamed(log, to):
    log.rename(to)
    log.touch()


def copied(log, to):
    shutil.copy(log, to)
    log.write_text("")


def compressed(log, to):
    Path(f"{to}.gz").write_bytes(gzip.compress(log.read_bytes()))
    log.unlink()
    log.touch()


@pytest.mark.parametrize("rotate", [renamed, copied, compressed])
@pytest.mark.parametrize("names", [("log.2", "log.1"), ("log-20260101", "log-20260102")])
@pytest.mark.parametrize("restarts", [False, True])
def test_no_line_is_lost_or_repeated_in_two_rotations(rotate, names, restarts):
    log = Path("log")
    log.write_text("read\n")
    reader = TextLog(log, "boot", None)
    assert [*reader.read()] == [b"read\n"]
    for name, line in zip(names, ("first\n", "second, and longer than the first\n"), strict=True):
        append(log, line)
        rotate(log, name)
    append(log, "third\n")
    if restarts:
        reader.close()
        reader = TextLog(log, "boot", reader.cursor)
    assert b"".join(reader.read()) == b"first\nsecond, and longer than the first\nthird\n"
    assert [*reader.read()] == []
    reader.close()


def test_a_rotated_log_is_followed_and_one_that_is_gone_is_unknown(machine, agent):
    machine.log("usb 1-1: new device")
    running = agent(machine).ready()
    running.stop()
    machine.log_xid(0, 79)
    compressed(machine.kernel_log, machine.root / "kern.log.1")
    machine.log_xid(1, 119)
    running.start()
    eventually(lambda: xids(running) == [79, 119])
    assert causes(running) == []

    running.stop()
    machine.kernel_log.unlink()
    machine.log("usb 1-1: gone")
    running.start()
    eventually(lambda: causes(running) == ["log-gap"])


def test_an_overrun_of_the_ring_buffer_is_unknown_until_a_reboot(machine, agent):
    os.mkfifo("kmsg")
    with Path("kmsg").open("r+b", buffering=0) as kmsg:
        kmsg.write(b"6,7,99,-;eth0: up\n")
        running = agent(machine, "--kernel-log=kmsg").ready()
        running.stop()
        kmsg.write(b"6,7,99,-;eth0: up\n6,8,99,-;eth0: down\n")
        running.start()
        eventually(lambda: causes(running) == [])
        running.stop()
        kmsg.write(b"6,5000,99,-;eth0: up\n")
        running.start()
        running.ready()
        result = audit(running.target, "--collect-interval=1h")
        assert result.code == 3
        assert "lost 4,991 records" in problems(result.report["nodes"][0])["faults-unknown"]
        assert running.own("unknown", cause="log-gap") == 1
        running.stop()
        machine.reboot()
        kmsg.write(b"6,0,1,-;Linux version 6.8\n")
        running.start()
        eventually(lambda: causes(running) == [])


def test_a_fatal_xid_from_before_its_first_start_is_unknown_until_a_release(machine, agent, watch):
    machine.log_xid(3, 119)
    running = agent(machine).ready()
    result = audit(running.target, "--collect-interval=1h")
    assert (result.code, running.faults()) == (3, [])
    assert "XID 119" in problems(result.report["nodes"][0])["faults-unknown"]
    running.stop()
    running.start()
    eventually(lambda: causes(running) == ["old-xid"])

    def verdict(watcher):
        return json.loads(watcher.get("/report"))["verdict"]

    watcher = watch(running.target, "--state-dir=state")
    watcher.wait_for(event="raised", code="faults-unknown")
    eventually(lambda: gpuvigil("release", running.target, "--state-dir=state").code == 0)
    eventually(
        lambda: verdict(watcher) == "ok" and "old-xid/" in Path("state/ledger.json").read_text()
    )
    watcher.kill()
    watcher = watch(running.target, "--state-dir=state")
    eventually(lambda: verdict(watcher) == "ok")


def test_with_damaged_state_it_reads_the_log_again_and_is_unknown(machine, agent):
    running = agent(machine).ready()
    machine.log_xid(0, 119)
    eventually(running.faults)
    running.stop()
    (running.state / "agent.json").write_bytes(b"\0" * 99)
    running.start()
    eventually(lambda: (xids(running), causes(running)) == ([119], ["state-lost"]))


def test_state_that_cannot_be_written_is_unknown_and_tried_again(machine, agent):
    running = agent(machine).ready()
    # Not even root can write to a folder as to a file.
    eventually((running.state / "agent.json").exists)
    (running.state / "agent.new").mkdir()
    machine.log_xid(0, 119)
    eventually(lambda: causes(running) == ["state-unsaved"])
    (running.state / "agent.new").rmdir()
    eventually(lambda: causes(running) == [])
    assert b"XID 119" in (running.state / "agent.json").read_bytes()


def test_with_no_kernel_log_it_is_unknown(machine, agent):
    running = agent(machine, "--kernel-log=none").ready()
    result = audit(running.target, "--collect-interval=1h")
    assert (result.code, causes(running)) == (3, ["log-unread"])
    assert audit("-", stdin=running.text().encode()).code == 3


def test_its_page_alone_tells_of_a_fault_and_a_missing_gpu(machine, agent, watch):
    Path("key").write_text("k" * 32)
    running = agent(machine).ready()
    machine.misbehave(GPU_IS_LOST, gpu=5)
    eventually(lambda: running.faults() and len(running.gpus()) == 7)
    piped = audit("-", stdin=running.text().encode())
    wrong_key = audit(running.target, "--key-file=key", "--quick")
    for result in (piped, wrong_key):
        (node,) = result.report["nodes"]
        assert (result.code, node["state"], node["gpus"]["expected"]) == (1, "faulty", 8)
    watcher = watch(running.target, "--key-file=key", "--state-dir=state")
    assert watcher.wait_for(event="raised", code="gpu-lost")


def test_each_fatal_xid_is_kept_and_each_gpu_has_its_event(machine, agent, watch):
    running = agent(machine).ready()
    watcher = watch(running.target, "--state-dir=state")
    for code in (48, 79, 119, 43):
        machine.log_xid(0, code)
    watcher.wait_for(event="raised", code="xid")
    machine.log_xid(1, 62)
    eventually(lambda: len(watcher.events(event="raised", code="xid")) == 2)
    assert machine.pci(1) in watcher.events(event="raised", code="xid")[1]["detail"]
    running.stop()
    running.start()
    first = running.faults()[0]
    assert (first["xid"], [it["xid"] for it in first["other_xids"]]) == (79, [48, 119])


def test_failures_that_are_no_xid(machine, agent):
    machine.set(7, domain=0x10000, bus=0x18)
    devices = machine.root / "sys/bus/pci/devices"
    (devices / f"{machine.pci(7)}.0").rename(devices / f"1{machine.pci(0)}.0")
    running = agent(machine).ready()
    machine.log(
        f"NVRM: Xid (PCI:1{machine.pci(0)}): 79, GPU has fallen off the bus.",
        f"nvidia {machine.pci(2)}.0: AER: PCIe Bus Error: severity=Uncorrectable (Fatal), type=x",
        f"NVRM: Xid (PCI:{machine.pci(3)}): 94, Contained: SM (0x1). RST: Yes, D-RST: No",
        f"NVRM: Xid (PCI:{machine.pci(4)}): 94, Contained: SM (0x1). RST: No, D-RST: No",
    )
    expected = {machine.uuids[gpu] for gpu in (7, 2, 3)}
    eventually(lambda: running.report()["sightings"])
    assert {it["gpu"] for it in running.faults()} == expected


LOADING = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.105.08"


def test_a_load_that_is_read_again_does_not_end_a_loss_of_state(machine, agent):
    machine.log(LOADING)
    running = agent(machine).ready()
    running.stop()
    (running.state / "agent.json").write_bytes(bytes(99))
    running.start()
    running.ready().sample()
    assert causes(running) == ["state-lost"]


def test_a_deleted_state_folder_is_written_again(machine, agent):
    running = agent(machine).ready()
    machine.send_event(0, 79)
    eventually(lambda: xids(running) == [79])
    saved = running.state / "agent.json"
    eventually(lambda: saved.exists() and '"xid":79' in saved.read_text())
    running.state.rename(machine.root / "deleted")
    eventually(lambda: saved.exists() and '"xid":79' in saved.read_text())


def test_the_first_start_reads_what_was_rotated_in_this_boot(machine, agent):
    machine.log_xid(0, 48)
    renamed(machine.kernel_log, before_the_boot := machine.root / "kern.log.2")
    os.utime(before_the_boot, (1, 1))
    machine.log_xid(1, 119)
    renamed(machine.kernel_log, machine.root / "kern.log.1")
    machine.log("usb 1-1: new device")
    running = agent(machine).ready()
    eventually(lambda: causes(running) == ["old-xid"])
    assert running.report()["unknowns"][0]["pci"] == machine.pci(1)


def test_an_empty_log_that_is_renamed_deleted_or_cut():
    (log := Path("log")).touch()
    reader = TextLog(log, "boot", None)
    assert [*reader.read()] == []
    renamed(log, "log.1")
    append("log.1", "late\n")
    assert [*reader.read()] == [b"late\n"]
    Path("log.1").unlink()
    log.unlink()
    with pytest.raises(FileNotFoundError):
        list(reader.read())
    reader.close()

    log.touch()
    os.utime(log, (1, 1))
    list((reader := TextLog(log, "boot", None)).read())
    reader.close()
    append(log, "copied to another folder\n")
    log.write_text("")
    reader = TextLog(log, "boot", reader.cursor)
    assert [*reader.read()] == [None]
    reader.close()
