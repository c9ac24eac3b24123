"""The systemd units of the agent and the watch."""

import re
import shutil
import subprocess

import pytest

from tests.support.command import GPUVIGIL, ROOT, gpuvigil
from tests.support.servers import silent

UNITS = ROOT / "deploy/systemd"


def setting(command, name):
    text = (UNITS / f"gpuvigil-{command}.service").read_text()
    return re.search(rf"^{name}=(.*)", text, re.MULTILINE)[1]


@pytest.mark.parametrize("unit", ["gpuvigil-agent.service", "gpuvigil-watch.service"])
def test_systemd_accepts_the_unit(tmp_path, unit):
    units, programs = tmp_path / "etc/systemd/system", tmp_path / "usr/local/bin"
    for folder, file in ((units, UNITS / unit), (programs, GPUVIGIL)):
        folder.mkdir(parents=True)
        shutil.copy(file, folder)
    shutil.copy("/bin/true", programs / "kill")
    (units / "sysinit.target").write_text("[Unit]\nDefaultDependencies=no\n")
    command = ["systemd-analyze", "verify", f"--root={tmp_path}", unit]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_with_the_manuals_settings_the_watch_hears_the_agent(machine, agent, watch, tmp_path):
    def arguments(command):
        program, word, variable = setting(command, "ExecStart").split()
        assert (program, word) == ("gpuvigil", command)
        line = re.search(rf"^{variable[1:]}=(.*)", (ROOT / "docs/install.md").read_text(), re.M)
        return line[1].split()

    running = agent(machine, *arguments("agent"), "--address=127.0.0.1:0").ready()
    here = (f"--host-root={machine.root}", f"--exporter-port={running.port}")
    watcher = watch(
        *arguments("watch"),
        *here,
        f"--agent-port={running.port}",
        # With no systemctl to be found, it cannot touch this machine's units.
        env={"STATE_DIRECTORY": str(running.state), "PATH": str(tmp_path)},
    )
    machine.log_xid(0, 79)
    watcher.wait_for(event="raised", code="xid")


@pytest.mark.parametrize(("command", "flag"), [("agent", "--address"), ("watch", "--listen")])
def test_only_a_usage_error_ends_the_unit(serve, machine, command, flag):
    def exit_code(*words):
        here = (
            f"--host-root={machine.root}",
            "--state-dir=state",
            *["127.0.0.1:1"][: command == "watch"],
        )
        variables = dict([setting(command, "Environment").split("=")])
        return str(gpuvigil(command, *here, *words, env=variables).code)

    final = setting(command, "RestartPreventExitStatus")
    assert exit_code("--misspelt") == final
    assert exit_code(f"{flag}={serve(silent).target}") not in (final, "0")
