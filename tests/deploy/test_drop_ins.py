"""The drop-ins for plain hosts."""

import re
import shlex
import shutil
import subprocess

import pytest

from tests.support.command import GPUVIGIL, ROOT, gpuvigil
from tests.support.nvml.machine import Machine

DROP_INS = ROOT / "deploy/systemd"
UNITS = ("nvidia-dcgm.service", "nvidia-dcgm-exporter.service")
PACKAGED = "[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=gpuvigil\nRestart=on-abort\n"


@pytest.mark.parametrize("unit", UNITS)
def test_systemd_accepts_the_drop_in(tmp_path, unit):
    def complaints():
        command = ["systemd-analyze", "verify", f"--root={tmp_path}", unit]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    units, programs = tmp_path / "etc/systemd/system", tmp_path / "usr/local/bin"
    shutil.copytree(DROP_INS / f"{unit}.d", units / f"{unit}.d")
    (units / unit).write_text(PACKAGED)
    programs.mkdir(parents=True)
    shutil.copy(GPUVIGIL, programs)
    assert complaints() == (0, "")

    with (units / f"{unit}.d/gpuvigil.conf").open("a") as drop_in:
        drop_in.write("Restrat=always\n")
    assert "Restrat" in complaints()[1]


@pytest.mark.parametrize("unit", UNITS)
def test_its_command_is_a_gate_that_works(tmp_path, unit):
    text = (DROP_INS / f"{unit}.d/gpuvigil.conf").read_text()
    _, *args = shlex.split(re.search(r"^ExecStartPre=(gpuvigil .*)", text, re.MULTILINE)[1])
    machine = Machine(tmp_path / "host")
    roots = ("--host-root", machine.root, "--driver-root", machine.root)
    assert gpuvigil(*args, *roots, env=machine.env).out == "ready: NVML lists 8 GPUs\n"
