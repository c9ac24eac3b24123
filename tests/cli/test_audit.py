import gzip
import os
import pty
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from gpuvigil.cli.audit import audit as command
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page
from tests.support import servers
from tests.support.command import GPUVIGIL, audit, gpuvigil, problems
from tests.support.servers import always, live

PAGE = render_page(gpus_of("saved"), 0)


def test_a_live_fleet(serve):
    good, frozen, empty = serve(live()), serve(always(PAGE)), serve(always(b""))
    Path("fleet").write_text(f"{good.target} 8\n{frozen.url}\n{empty.target}\n")
    result = audit("@fleet", "--expect-gpus", 8, "--collect-interval", "200ms")
    assert (result.code, result.report["verdict"]) == (1, "failing")
    assert result.report["gpus"] == {"expected": 24, "exported": 16, "fresh": 8, "scraped": None}
    assert {name: [*problems(node)] for name, node in result.nodes.items()} == {
        good.target: [],
        frozen.url: ["exporter-frozen"],
        empty.target: ["exporter-empty"],
    }
    assert result.nodes[good.target]["expected_from"] == "@fleet"
    assert len(good.requests) == 2
    assert result.err == ""


def test_a_page_on_standard_input():
    result = audit("-", "--expect-gpus", 8, stdin=gzip.compress(PAGE))
    assert (result.code, result.report["not_checked"]) == (0, ["fresh", "scraped"])
    assert audit("-", "--strict", stdin=PAGE).code == 3
    assert audit("-", "--expect-total", 9, stdin=PAGE).code == 1


@pytest.mark.slow
def test_bad_targets_spoil_nothing_and_fit_in_memory(serve):
    Path("binary").write_bytes(bytes(range(256)) * 99)
    Path("short-lines").write_bytes(b"\n" * (31 << 20) + b"ab\n" * 99_999)
    good, endless = serve(live()), serve(servers.endless)
    causes = {
        "binary": "binary data",
        "short-lines": 'the line "ab"',
        "/dev/zero": "limit of 32 MiB",
        serve(always(gzip.compress(b"#" * (99 << 20)) * 20)).url: "limit of 32 MiB",
        serve(servers.trickling).url: "only a part of the answer",
        serve(always(status=302, headers="Location: /\r\n")).url: "redirect loop",
        **{f"{endless.url}?{number}": "limit of 32 MiB" for number in range(24)},
    }
    half_a_gib = ("sh", "-c", 'ulimit -d 524288 && exec "$0" "$@"')
    result = audit(good.url, *causes, "--timeout", "4s", prefix=half_a_gib)
    nodes = result.nodes
    assert nodes[good.url]["state"] == "ok"
    for name, cause in causes.items():
        assert cause in "".join(problems(nodes[name]).values())


def test_many_targets_fit_in_few_files(serve):
    server = serve(always(PAGE))
    few_files = ("sh", "-c", 'ulimit -n 48 && exec "$0" "$@"')
    result = audit(*(f"{server.url}?{n}" for n in range(150)), "--quick", prefix=few_files)
    assert {code for node in result.nodes.values() for code in problems(node)} == {"sampled-only"}
    assert len(server.requests) == 150


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["gone.prom"], "cannot read gone.prom"),
        (["-", "--timeout", "10"], "'10' is not a duration"),
        (["-", "--collect-interval", "0s"], "more than zero"),
        (["-", "--expect-gpus", "0"], "--expect-gpus"),
        (["-", "--output", "gone/report"], "cannot write gone/report"),
        (["-", "--ca-file", __file__], "not a readable PEM certificate"),
        (["-", "--client-cert", __file__], "not a matching, unencrypted PEM pair"),
        (["@fleet", "--output", "fleet"], "also an input"),
        (["-", "--username", "me"], "--password-file"),
        (["-", "--node", "gpu-z"], "no GPU node named gpu-z"),
        (["gone/\x1b[2J"], r"gone/\x1b[2J"),
    ],
)
def test_bad_usage(args, cause):
    result = audit(*args)
    assert (result.code, result.out) == (2, "")
    assert cause in result.err


def test_an_empty_list_finds_no_gpus():
    Path("fleet").write_text("# nothing yet\n")
    result = audit("@fleet")
    assert (result.code, [*problems(result.report)]) == (3, ["no-gpus-found"])


def test_every_option_has_its_variable():
    for option in command.params:
        assert option.name == "targets" or f"--{option.name.replace('_', '-')}" in option.opts
    env = {"GPUVIGIL_AUDIT_FORMAT": "json", "GPUVIGIL_AUDIT_EXPECT_GPUS": "9"}
    assert gpuvigil("audit", "-", stdin=PAGE, env=env).report["gpus"]["expected"] == 9


def test_output_goes_to_a_file():
    result = gpuvigil("audit", "-", "--output", "report.html", stdin=PAGE)
    assert (result.code, result.out) == (0, "")
    assert "<title>OK: 8 of 8 GPUs exported" in Path("report.html").read_text()


@pytest.mark.parametrize(("redirection", "code"), [("<&- 2>&-", 0), (">&-", 2), (">/dev/full", 2)])
def test_closed_and_full_streams_are_no_failing_fleet(redirection, code):
    Path("page").write_bytes(PAGE)
    assert audit("page", prefix=("sh", "-c", f'"$0" "$@" {redirection}')).code == code


def test_ctrl_c_prints_what_is_known(serve):
    good, asked_often = serve(live()), threading.Semaphore(0)
    still = serve(lambda *_: asked_often.release() or servers.response(PAGE))
    args = [GPUVIGIL, "audit", good.url, still.url]
    with subprocess.Popen(args, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        for _ in range(4):
            assert asked_often.acquire(timeout=60)
        run.send_signal(signal.SIGINT)
        out, err = run.communicate()
    assert run.returncode == 3
    assert out.startswith("UNKNOWN  8 of 16 GPUs proven, 8 more exported")
    assert "no change yet on 8 GPUs" in out
    assert err.startswith("Interrupted")


def on_a_terminal(*args, **env):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **env}
    with subprocess.Popen([GPUVIGIL, *args], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    return shown.decode()


def test_a_terminal_gets_progress_and_colour_unless_told_not_to(serve):
    url, green = serve(live()).url, "\x1b[32m"
    shown = on_a_terminal("audit", url)
    assert "nodes decided" in shown
    assert green in shown
    assert green not in on_a_terminal("audit", url, NO_COLOR="1")
    assert "\x1b" not in gpuvigil("audit", url).out


def test_shell_completion():
    env = {"_GPUVIGIL_COMPLETE": "bash_complete", "COMP_WORDS": "gpuvigil audit --form"}
    assert gpuvigil(env=env | {"COMP_CWORD": "2"}).out.split() == ["plain,--format"]
