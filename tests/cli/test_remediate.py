"""Remediation of a plain host, with the site's commands and a real agent."""

import json
from pathlib import Path

from tests.support.command import gpuvigil
from tests.support.servers import closed_port
from tests.support.waiting import eventually


def command(step, *words):
    return f"--{step}-command=sh record {step} {' '.join(words)}"


def write_site_files():
    """A step fails while its file `no-STEP` exists, as the drain does at first."""
    Path("record").write_text('test ! -e "no-$1" && echo "$@" >>ran')
    Path("key").write_text("0123456789abcdef")
    Path("no-drain").touch()


def ran():
    return Path("ran").read_text().splitlines()


def test_a_reset_by_the_watch_and_a_reboot_by_hand(machine, agent, watch):
    write_site_files()
    running = agent(machine, "--key-file=key").ready()
    name, common = running.target, ("--key-file=key", "--state-dir=state")
    marks = "--quarantine", command("quarantine"), command("release"), "--hold=0"
    assert "needs --quarantine" in gpuvigil("watch", name, "--remediate").err
    assert (
        "only with --reboot-command" in gpuvigil("watch", name, *common, *marks, "--remediate").err
    )
    steps = command("drain"), command("reset", "{gpu}"), command("test", "{node}")
    watcher = watch(name, *common, *marks, "--remediate", *steps)
    eventually(lambda: watcher.states() == {name: "ok"})
    assert "is not in quarantine" in gpuvigil("remediate", name, name, *common, *steps).err
    machine.log_xid(3, 119)
    watcher.wait_for(event="waiting")
    assert "remediation: draining since" in gpuvigil("status", "--state-dir=state").out
    Path("no-drain").unlink()
    watcher.wait_for(action="unquarantine")
    once = [it for it in ran() if it != "drain"]
    assert once == ["quarantine", f"reset {machine.uuids[3]}", f"test {name}", "release"]
    eventually(lambda: watcher.states() == {name: "ok"})

    machine.log_xid(3, 79)
    assert "there is no --reboot-command" in watcher.wait_for(action="needs-person")["detail"]
    running.reboot()
    by_hand = "remediate", name, name, *common, command("reboot")
    assert "had --drain-command" in gpuvigil(*by_hand).err
    done = gpuvigil(*by_hand, *steps)
    assert (done.code, "testing the node" in done.err, "reboot" in ran()) == (0, True, False)
    eventually(lambda: ran()[-1] == "release")


def test_a_host_that_gets_the_name_during_the_drain_is_not_reset(machine, agent, watch):
    def name(target):
        Path("hosts.json").write_text(json.dumps([{"targets": [target], "labels": {"node": "n"}}]))

    write_site_files()
    name(agent(machine, "--key-file=key").ready().target)
    steps = [command(it, "{host}") for it in ("quarantine", "release", "drain", "reset")]
    common = "--key-file=key", "--state-dir=state", "--interval=5s"
    watcher = watch("@hosts.json", *common, "--quarantine", "--remediate", *steps)
    machine.log_xid(3, 119)
    eventually(lambda: any("--drain-command failed" in it["detail"] for it in watcher.events()))

    name(f"127.0.0.2:{closed_port()}")
    eventually(lambda: "the list was read again" in watcher.log)
    Path("no-drain").unlink()
    watcher.sweep(2)
    assert {it.split()[1] for it in ran()} == {"127.0.0.1"}
