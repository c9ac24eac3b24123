"""From a notification to the host's return, on plain hosts with real agents."""

import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import GPUVIGIL, audit, gpuvigil
from tests.support.nvml.machine import Machine
from tests.support.on_call import printed, run_printed
from tests.support.servers import closed_port
from tests.support.waiting import eventually

STATE = "--state-dir=state"
RECORD = """
import pathlib, sys
if pathlib.Path('fail').exists():
    sys.exit('the queue manager is away')
print(*sys.argv[1:], file=open('commands', 'a'))
"""


def commands():
    return Path("commands").read_text().splitlines() if Path("commands").exists() else []


def status(*args):
    return gpuvigil("status", STATE, *args).out


def shows(words, *args):
    return eventually(lambda: words in (text := status(*args)) and text)


@pytest.fixture
def hosts(agent, tmp_path):
    """Start agents, and list them in a file_sd file. A host's first letter is its rack."""

    def start(*names, args=()):
        Path("key").write_text("0123456789abcdef")
        agents = [agent(Machine(tmp_path / it, it, 2), "--key-file=key", *args) for it in names]
        groups = [
            {"targets": [it.ready().target], "labels": {"node": name, "rack": name[0]}}
            for name, it in zip(names, agents, strict=True)
        ]
        Path("hosts.json").write_text(json.dumps(groups))
        return agents

    return start


@pytest.fixture
def watching(watch):
    def start(*args, quarantine=True):
        command = shlex.join([sys.executable, "-c", RECORD])
        marks = (
            "--quarantine",
            f"--quarantine-command={command} close {{node}} {{reason}}",
            f"--release-command={command} open {{node}}",
        )
        common = ("@hosts.json", STATE, "--key-file=key", "--expect-gpus=2", "--hold=1s")
        watcher = watch(*common, *(marks if quarantine else ()), *args)
        eventually(lambda: set(watcher.states().values()) == {"ok"})
        return watcher

    return start


def test_an_incident_needs_only_the_printed_commands(hosts, watching, chat, tmp_path):
    broken, _ = hosts("a1", "a2")
    machine, watcher = broken.machine, watching(f"--notify={chat.url}")
    machine.log_xid(1, 79, "GPU has fallen off the bus.")
    message = chat.wait_for("quarantine for xid")
    assert message.startswith("gpuvigil: xid on a1\n")
    assert f"GPU 1 ({machine.uuids[1]}, PCI 0000:19:00)" in message
    assert commands() == ["close a1 xid-79"]
    assert 'fix="reboot the node; if it happens again' in watcher.get("/metrics")

    shown = run_printed(message, "gpuvigil status")
    assert "no reboot, driver reload or new GPU has been seen" in shown
    assert "mark: --quarantine-command was run" in shown
    assert printed(shown.partition("next:")[2], "sudo") == "sudo reboot"
    broken.reboot()
    chat.wait_for("unquarantine")
    assert commands() == ["close a1 xid-79", "open a1"]
    shows("2 nodes: 2 ok")
    assert chat.url not in watcher.log + watcher.get("/metrics") + watcher.get("/report")


def test_status_without_quarantine_and_with_a_misspelt_node(hosts, watching):
    (broken,) = hosts("gpu-17")
    watcher = watching("--hold=1h", quarantine=False)
    broken.machine.log_xid(0, 48)
    shown = shows("no mark: the watch runs without --quarantine")
    assert "From a watch that changes nothing" in shown
    misspelt = gpuvigil("status", "gpu17", STATE)
    assert (misspelt.code, "Did you mean gpu-17?" in misspelt.err) == (2, True)

    advice = "reset the GPU, or reboot the node"
    assert advice in gpuvigil("xid", "48").out.lower().replace("gpu", "GPU")
    remedy = audit(broken.target, "--quick").report["nodes"][0]["findings"][0]["remedy"]
    assert remedy.startswith(advice.replace("reset", "Reset"))
    assert 'id="gpuvigilgpufaulty"' in watcher.get("/runbook")

    with subprocess.Popen([GPUVIGIL, "status", "--watch", STATE], stdout=subprocess.PIPE) as live:
        try:
            assert b"1 faulty" in live.stdout.readline()
            broken.reboot()
            assert any(b"the node has rebooted" in line for line in live.stdout)
        finally:
            live.send_signal(signal.SIGINT)


def test_after_a_reboot_that_did_not_help_nothing_says_reboot(hosts, watching):
    (broken,) = hosts("a1")
    watching()
    broken.machine.log_xid(1, 79)
    eventually(commands)
    broken.stop()
    broken.machine.reboot()
    broken.machine.set(count=1)
    shutil.rmtree(broken.machine.root / "sys/bus/pci/devices/0000:19:00.0")
    broken.start()
    shown = shows("Another normal reboot will not help", "a1")
    assert "sudo reboot" not in shown
    assert commands() == ["close a1 xid-79"]


def test_release_asks_on_a_terminal(hosts, watching):
    (broken,) = hosts("a1")
    watching()
    broken.machine.log_xid(1, 79)
    shows("mark: --quarantine-command was run")

    def release(answer):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        command = [GPUVIGIL, "release", "a1", "19:00.0", STATE]
        done = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=60)
        os.close(keyboard), os.close(terminal)
        return done

    assert "these have one: GPU 1 (" in gpuvigil("release", "a1", "0", STATE).err
    assert (release(b"\n").returncode, commands()) == (1, ["close a1 xid-79"])
    done = release(b"y\n")
    assert (done.returncode, commands()) == (0, ["close a1 xid-79", "open a1"])
    assert "releasing GPU 1 (" in done.stdout
    assert "Release anyway?" in done.stderr
    assert "a person has released it, but it has not recovered" in status()


@pytest.mark.slow
def test_pools_have_budgets_and_a_reload_changes_them(hosts, watching):
    policy = "version: 1\nbudgets: {quarantine: %d}\npools:\n"
    policy += "- {name: rack-a, match: {labels: {rack: a}}, budgets: {quarantine: %d}}\n"
    Path("policy.yaml").write_text(policy % (2, 1))
    agents = hosts("a1", "a2", "b1", "b2")
    watcher = watching("--policy=policy.yaml")
    for number, each in enumerate(agents, 1):
        each.machine.log_xid(0, 79)
        watcher.wait_for(event="raised", node=each.machine.root.name)
        eventually(lambda number=number: len(commands()) == (number + 1) // 2)
    shows("no mark: only 1 node of the pool rack-a may be in quarantine", "a2")
    shown = shows("no mark: only 2 nodes may be in quarantine", "b2")
    assert "Quarantine budget of the pool rack-a: 1 of 1 node used." in shown
    assert commands() == ["close a1 xid-79", "close b1 xid-79"]

    Path("policy.yaml").write_text(policy % (4, 4) + "budgets: {}")
    eventually(lambda: watcher.metric("findings", code="policy-invalid", kind="note"))
    assert "`budgets` is given twice" in shows("policy-invalid")
    assert len(commands()) == 2

    Path("policy.yaml").write_text(policy % (3, 2))
    eventually(lambda: commands()[2:] == ["close a2 xid-79"])
    eventually(lambda: watcher.metric("findings", code="policy-invalid", kind="note") == 0)


def test_an_xid_changes_its_meaning_with_no_restart(hosts, watching):
    Path("policy.yaml").write_text("version: 1\n")
    (host,) = hosts("a1", args=["--policy=policy.yaml"])
    watching("--policy=policy.yaml")
    host.machine.log_xid(0, 13)
    host.sample()
    assert host.faults() == []

    Path("policy.yaml").write_text("version: 1\nxids: {fatal: [13]}\n")
    eventually(lambda: "policy was reloaded" in host.log)
    host.machine.log_xid(1, 13)
    eventually(lambda: commands() == ["close a1 xid-13"])

    Path("policy.yaml").write_text("version: 1\nxids: {harmless: [13]}\n")
    shown = shows("The policy lists XID 13 as harmless", "a1")
    run_printed(shown, "gpuvigil release")
    assert commands() == ["close a1 xid-13", "open a1"]


def test_a_command_that_failed_runs_again_in_the_next_watch(hosts, watching, watch):
    (broken,) = hosts("a1")
    first = watching()
    Path("fail").touch()
    broken.machine.log_xid(0, 79)
    assert "the queue manager is away" in first.wait_for(reason="no-access")["detail"]
    shows("mark: --quarantine-command has not succeeded yet")
    first.kill()
    Path("fail").unlink()
    watch(*first.process.args[2:])
    eventually(lambda: commands() == ["close a1 xid-79"])


def test_a_bad_policy_stops_the_start():
    Path("policy.yaml").write_text("version: 1\nxids:\n  fatl: [13]\n")
    for command in (("policy",), ("watch", "127.0.0.1:1", STATE), ("xid", "13")):
        result = gpuvigil(*command, "--policy=policy.yaml")
        assert result.code == 2
        assert "policy.yaml: line 3, `xids`: there is no key `fatl`" in result.err


def test_what_policy_prints_is_a_policy():
    text = "version: 1\nxids: {fatal: [13, 31]}\npools: [{name: a, match: {labels: {x: on}}}]"
    Path("policy.yaml").write_text(text)
    Path("active.yaml").write_text(gpuvigil("policy", "policy.yaml", "--harmless-xids=31").out)
    active = json.loads(gpuvigil("policy", "active.yaml", "--format=json").out)
    assert active.pop("checks")["fabric"] == {"severity": "failed"}
    assert active.pop("remediation")["per_day"] == 10
    assert active == {
        "version": 1,
        "xids": {"harmless": [31], "fatal": [13]},
        "budgets": {"quarantine": "10%"},
        "pools": [{"name": "a", "match": {"labels": {"x": "on"}}}],
    }


def test_a_host_whose_gpus_are_all_in_virtual_machines_is_excluded(agent, tmp_path):
    machine = Machine(tmp_path / "host", gpus=2, loaded=False)
    for device in (machine.root / "sys/bus/pci/devices").iterdir():
        (device / "driver").symlink_to("../../drivers/vfio-pci")
    running = agent(machine)
    eventually(lambda: running.report().get("passed_through"))
    assert audit(running.target, "--quick").nodes[running.target]["state"] == "excluded"


def edit_list(change):
    groups = json.loads(Path("hosts.json").read_text())
    Path("hosts.json").write_text(json.dumps(change(groups)))


def named(group, name):
    return group | {"labels": {"node": name}}


def test_a_mark_stays_with_its_address_and_a_dead_host_can_be_released(hosts, watching):
    broken, _ = hosts("a1", "b1")
    watcher = watching()
    broken.machine.log_xid(0, 79)
    watcher.wait_for(action="quarantine")

    edit_list(lambda groups: [named(groups[0], "a9"), groups[1]])
    assert "it still had xid" in watcher.wait_for(event="removed", node="a1")["detail"]
    shown = shows("a9 (a1)  faulty, quarantined")
    assert ("a1" in shown.replace("(a1)", ""), watcher.events(event="cleared")) == (False, [])

    edit_list(lambda groups: [named(groups[1], "a9")])
    shows(f"{broken.url}/metrics  not checked by a watch, quarantined")
    assert commands() == ["close a1 xid-79"]
    Path("fail").touch()
    assert gpuvigil("release", f"{broken.url}/metrics", STATE).code == 0
    assert "the queue manager is away" in watcher.wait_for(action="unquarantine")["detail"]


@pytest.mark.parametrize("answers", [True, False])
def test_a_host_that_gets_the_name_of_a_broken_one_gets_none_of_its_faults(
    hosts, watching, answers
):
    broken, spare = hosts("a1", "b1")
    watcher = watching("--grace=1s")
    broken.machine.log_xid(0, 79)
    watcher.wait_for(action="quarantine")

    target = spare.target if answers else f"127.0.0.1:{closed_port()}"
    edit_list(lambda groups: [groups[0] | {"targets": [target]}])
    watcher.wait_for(event="removed", node="b1")
    broken.machine.log_xid(1, 79)
    shows(f"{broken.url}/metrics  not checked by a watch, quarantined")
    eventually(lambda: watcher.states() == {"a1": "ok" if answers else "blind"})
    watcher.sweep(4)
    assert commands() == ["close a1 xid-79"]


def test_a_named_host_that_leaves_the_list_keeps_its_count(hosts, watching):
    hosts("a1", "b1")
    watcher = watching(quarantine=False)
    watcher.sweep(4)
    edit_list(lambda groups: groups[:1])
    watcher.wait_for(event="removed", node="b1")
    watcher.sweep(8)
    watcher.kill()
    # A new watch knows of b1 only from the stored counts.
    assert watching(quarantine=False).wait_for(event="removed")["node"] == "b1"


def test_a_second_watch_does_not_hide_a_fault_and_a_relapse_is_announced(hosts, watching, watch):
    broken, healthy = hosts("a1", "b1")
    watcher = watching("--hold=1h", quarantine=False)
    broken.machine.log_xid(0, 48)
    shows("1 faulty")
    other = watch(healthy.target, STATE)
    eventually(lambda: other.log.count("serving on") == 2)
    other.sweep(8)
    assert "1 faulty" in status()

    broken.reboot()
    shown = shows("of the hold is left", "a1")
    assert "the node has rebooted, and the GPU is healthy" in shown
    assert "next: Nothing to do." in shown
    broken.machine.log_xid(0, 79)
    eventually(lambda: "XID 79" in watcher.events(event="raised", code="xid")[-1]["detail"])
