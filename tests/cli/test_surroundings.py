"""A watch or an agent must keep working despite bad pipes, clients, exporters and files."""

import fcntl
import json
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from gpuvigil.node.state import StateFolder
from tests.support.command import GPUVIGIL
from tests.support.servers import always, closed_port, live
from tests.support.waiting import eventually

FAST = ("--collect-interval=300ms", "--grace=1s", "--state-dir=state")


@contextmanager
def with_full_pipes(*arguments, env=None):
    """The command, and the reading end of its standard output and error."""
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096))
    pipes = {"stdout": writer, "stderr": writer, "env": os.environ | (env or {})}
    with subprocess.Popen([GPUVIGIL, *arguments], **pipes) as process, open(reader, "rb") as out:  # noqa: PTH123
        os.close(writer)
        try:
            yield process, out
        finally:
            process.kill()


def page_at(port, path):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 30) as connection:
        connection.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        with connection.makefile() as answer:
            return answer.read()
    return ""


@pytest.mark.parametrize("is_read_later", [False, True])
def test_a_watch_whose_output_nobody_reads(serve, is_read_later):
    port = closed_port()
    arguments = (serve(always()).url, f"--listen=127.0.0.1:{port}", "--interval=200ms", *FAST)
    with with_full_pipes("watch", *arguments) as (process, out):
        eventually(lambda: "exporter-empty" in page_at(port, "/report"))
        if is_read_later:
            events = (json.loads(line) for line in out if line.startswith(b"{"))
            assert next(events)["code"] == "exporter-empty"
        process.terminate()
        assert process.wait(30) == 0


def test_an_agent_whose_output_nobody_reads(machine):
    port = closed_port()
    places = (f"--host-root={machine.root}", f"--kernel-log={machine.kernel_log}")
    arguments = (f"--address=127.0.0.1:{port}", "--state-dir=state", *places)
    with with_full_pipes("agent", *arguments, env=machine.env) as (process, _):
        eventually(lambda: "DCGM_FI" in page_at(port, "/metrics"))
        machine.log_xid(0, 79)
        eventually(lambda: "gpuvigil_agent_fault{" in page_at(port, "/metrics"))
        process.terminate()
        assert process.wait(30) == 0


def test_idle_connections_do_not_blind_a_watch_with_few_files(serve, watch):
    targets = [serve(live(name)).url for name in "abc"]
    watcher = watch(*targets, "--expect-gpus=8", *FAST, prefix=("prlimit", "--nofile=256:256"))
    eventually(lambda: set(watcher.states().values()) == {"ok"})
    port = int(re.search(r"serving on \S+:(\d+)", watcher.log)[1])
    with ExitStack() as idle:
        for _ in range(300):
            idle.enter_context(socket.create_connection(("127.0.0.1", port), 30))
        watcher.sweep(8)
        assert set(watcher.states().values()) == {"ok"}
    assert watcher.events(event="raised") == []


def test_deleting_the_state_folder_leaves_one_leader(serve, watch):
    repair = ("--repair", "--restart-command=true")
    target = serve(live()).url
    first = watch(target, *repair, *FAST)
    eventually(lambda: first.metric("acting"))
    shutil.rmtree("state")
    second = watch(target, *repair, *FAST)
    second.sweep(8)
    assert first.metric("acting") + second.metric("acting") == 1


def test_a_watch_that_cannot_read_its_ledger_is_not_ok(serve, watch):
    Path("state").mkdir()
    Path("state/ledger.json").write_text("{")
    watcher = watch(serve(live()).url, *FAST)
    eventually(lambda: set(watcher.states().values()) == {"ok"})
    report = json.loads(watcher.get("/report"))
    assert (report["verdict"], report["findings"][0]["code"]) == ("unknown", "ledger-unusable")


def move_the_date(name, key, seconds):
    """As if the file had been written while the date was different."""
    stored = json.loads(Path(name).read_text())
    Path(name).write_text(json.dumps(stored | {key: stored[key] + seconds}))


@pytest.mark.parametrize("jump", [-86_400, 86_400])
def test_a_change_of_the_date_moves_neither_a_pause_nor_the_folders_clock(jump):
    state = StateFolder(Path())
    state.pause(3600)
    move_the_date("pause.json", "until", jump)
    assert 3000 < state.pause_left() <= 3600
    state.now()
    move_the_date("clock.json", "booted", jump)
    assert state.now() == pytest.approx(time.time() + jump, abs=600)

    for name in ("pause.json", "clock.json"):
        Path(name).write_text(Path(name).read_text().replace('"boot": "', '"boot": "earlier-'))
    assert state.pause_left() == pytest.approx(max(0, 3600 + jump), abs=600)
    assert state.now() == pytest.approx(time.time(), abs=600)
