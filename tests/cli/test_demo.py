import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.command import GPUVIGIL, gpuvigil


def test_the_demo_finds_what_it_planted():
    result = gpuvigil("demo")
    assert result.code == 0
    assert "FAILING  126 of 144 GPUs proven" in result.out
    assert "Found 6 of 6 planted faults, with 0 other findings." in result.out
    assert re.findall(r"^  (restart-\w+|cured|taint|untaint) ", result.out, re.MULTILINE) == [
        "restart-hostengine",
        "restart-exporter",
        "cured",
        "taint",
        "untaint",
    ]
    steps = re.findall(r"^  (\w+ing|done) +xid ", result.out, re.MULTILINE)
    assert [it for it in steps if it != "waiting"] == ["draining", "rebooting", "testing", "done"]
    assert "8 of 8 GPUs have fresh metrics" in result.out
    assert "18 of 18" in result.out
    assert "keeps work off 0000:1d:00 alone" in result.out
    assert re.search("waiting: .* not loaded\n  keeps the pod from starting", result.out)
    assert "126 of 144 GPUs proven" in Path("gpuvigil-demo.html").read_text()


@pytest.mark.slow
def test_serve_leaves_a_fleet_that_its_suggested_command_audits():
    with subprocess.Popen([GPUVIGIL, "demo", "--serve"], stdout=subprocess.PIPE, text=True) as demo:
        try:
            suggestion = next(line for line in demo.stdout if " audit @" in line)
            result = gpuvigil(*shlex.split(suggestion)[1:])
        finally:
            demo.send_signal(signal.SIGINT)
    assert result.out.startswith("FAILING  134 of 144 GPUs proven")
    assert demo.returncode == 0
