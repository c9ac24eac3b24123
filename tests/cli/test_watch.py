"""`watch` on targets and on this host. A `systemctl` script on PATH replaces systemd."""

import json
import os
import shlex
import socket
import sys
from itertools import count
from pathlib import Path

import jsonschema
import pytest

from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page
from tests.support.command import SCHEMA, gpuvigil
from tests.support.servers import closed_port, live, response
from tests.support.waiting import eventually

FAST = ("--collect-interval=300ms", "--grace=1s", "--state-dir=state")
RECORD = "import json, sys; print(json.dumps(sys.argv[1:]), file=open('restarts', 'a'))"


def restarts():
    path = Path("restarts")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def frozen_until_restarted(extra=lambda: b""):
    gpus, collections = gpus_of("a"), count(1)
    return lambda *_: response(render_page(gpus, next(collections) if restarts() else 0) + extra())


def test_what_it_publishes(serve, watch):
    good, frozen = serve(live("good")), serve(frozen_until_restarted())
    watcher = watch(good.url, frozen.url, "--expect-gpus=8", *FAST)
    raised = watcher.wait_for(event="raised")
    assert raised.keys() == {"time", "event", "node", "code", "detail", "remedy"}
    assert (raised["node"], raised["code"]) == (frozen.url, "exporter-frozen")
    assert "--restart-command" in watcher.wait_for(event="proposed")["detail"]

    eventually(lambda: "memory-unknown" in watcher.get("/report"))
    jsonschema.validate(json.loads(watcher.get("/report")), SCHEMA)
    assert "8 of 16 GPUs proven" in watcher.get("/")
    assert watcher.get("/healthz") == "ok\n"
    assert watcher.metric("gpus", link="fresh") == 8
    assert watcher.metric("findings", code="exporter-frozen", kind="monitoring") == 1
    assert watcher.metric("last_sweep_timestamp_seconds") > 0
    assert "GPU-" not in watcher.get("/metrics")


def test_the_users_command_gets_text_and_no_shell(serve, watch):
    target = serve(frozen_until_restarted()).url + "?a=$(touch${IFS}pwned);b"
    command = shlex.join([sys.executable, "-c", RECORD, "{node}", "on {host}"])
    assert gpuvigil("pause", "--state-dir=state").code == 3
    watchers = [watch(target, "--repair", "--restart-command", command, *FAST) for _ in range(2)]
    eventually(lambda: any(it.events(reason="switched-off") for it in watchers))
    assert gpuvigil("pause", "--state-dir=state").code == 0
    assert "repairs are off" in gpuvigil("status", "--state-dir=state").out

    assert gpuvigil("resume", "--state-dir=state").code == 0
    eventually(lambda: any(it.events(action="cured") for it in watchers))
    assert restarts() == [[target, "on 127.0.0.1"]]
    assert sorted(it.metric("acting") for it in watchers) == [0, 1]
    assert not Path("pwned").exists()


def test_a_command_that_fails_says_why(serve):
    target = serve(frozen_until_restarted()).url
    command = shlex.join([sys.executable, "-c", "raise SystemExit('no route to host')"])
    result = gpuvigil("repair", target, "--restart-command", command, *FAST)
    assert result.code == 1
    assert "exited with 1: no route to host" in result.out


def test_a_leak_on_the_page(serve, watch):
    scrapes = count()
    page = live()
    leaking = lambda *_: response(  # noqa: E731
        page().partition(b"\r\n\r\n")[2]
        + b"process_resident_memory_bytes %d\n" % (next(scrapes) << 20)
    )
    watcher = watch(
        serve(leaking).url, "--interval=30ms", "--memory-ceiling=200Mi", "--state-dir=state"
    )
    assert "will reach 200 MiB" in watcher.wait_for(code="exporter-leaking")["detail"]


SYSTEMCTL = f"""#!{sys.executable}
import json, pathlib, sys
verb, unit = sys.argv[1], sys.argv[-1]
log = pathlib.Path("restarts")
active = unit in pathlib.Path("active").read_text().split()
if verb == "show":
    runs = log.read_text().count(json.dumps(unit)) if log.exists() else 0
    print(f"MemoryMax=infinity\\nControlGroup=/system.slice/{{unit}}.service")
    print(f"ActiveState={{'active' if active else 'inactive'}}\\nActiveEnterTimestampMonotonic=0")
    print(f"InvocationID={{runs:032x}}" if active else "InvocationID=")
else:
    print(json.dumps([verb, unit]), file=log.open("a"))
"""


@pytest.fixture
def on_this_host(watch):
    def start(port, active, *args):
        Path("bin").mkdir()
        Path("bin/systemctl").write_text(SYSTEMCTL)
        Path("bin/systemctl").chmod(0o755)
        Path("active").write_text(active)
        here = ("--platform=local", "--host-root=.", f"--exporter-port={port}", "--expect-gpus=8")
        return watch(
            *here,
            "--repair",
            *FAST,
            *args,
            env={"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}"},
        )

    return start


def test_units_are_restarted_in_order(serve, on_this_host):
    def hostengine(request, _):
        listed = (8 if restarts() else 0).to_bytes(4, "little")
        return request.encode("latin-1")[:-8] + listed + bytes(4)

    page = live()
    exporter = serve(lambda *_: page() if len(restarts()) == 2 else response())
    units = "nvidia-dcgm nvidia-dcgm-exporter"
    watcher = on_this_host(exporter.port, units, f"--hostengine-port={serve(hostengine).port}")
    assert watcher.wait_for(action="cured")["node"] == socket.gethostname()
    assert restarts() == [["try-restart", unit] for unit in units.split()]


def test_a_stopped_unit_stays_stopped(on_this_host):
    watcher = on_this_host(closed_port(), "")
    assert "is inactive" in watcher.wait_for(reason="not-restartable")["detail"]
    assert restarts() == []


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["watch", "127.0.0.1:1", "--repair"], "needs --restart-command"),
        (["watch", "127.0.0.1:1", "--restart-command=gone {node}"], "names no program"),
        (["watch", "127.0.0.1:1", "--restart-command='a"], "no closing quotation"),
        (["watch", "127.0.0.1:1", "--listen=9401"], "not HOST:PORT"),
        (["watch", "127.0.0.1:1", "--memory-ceiling=512"], "write it as 512Mi"),
        (["watch", "127.0.0.1:1", "--listen=127.0.0.1:0", "--node=b"], "no GPU node named b"),
        (["watch", __file__], "is a saved page"),
        (["status"], "there is no ledger"),
        (["release"], "give a NODE or --all"),
    ],
)
def test_bad_usage(args, cause):
    result = gpuvigil(*args, "--state-dir=state")
    assert result.code == 2
    assert cause in result.err


def test_a_port_in_use(serve):
    result = gpuvigil("watch", "127.0.0.1:1", "--state-dir=state", "--listen", serve(live()).target)
    assert result.code == 2
    assert "Address already in use" in result.err
