"""Lists of targets from files, http_sd and real Ansible, and how a watch follows them."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.support.command import GPUVIGIL, audit, gpuvigil, problems
from tests.support.servers import live, response
from tests.support.waiting import eventually


def groups(**servers):
    return [{"targets": [it.target], "labels": {"node": name}} for name, it in servers.items()]


def test_a_broken_emptied_or_removed_list_keeps_the_fleet(serve, watch):
    a, b, file = serve(live("a")), serve(live("b")), Path("hosts.json")
    file.write_text(json.dumps(groups(a=a)))
    watcher = watch("@hosts.json", "--state-dir=state", "--expect-gpus=8")
    eventually(lambda: watcher.states() == {"a": "ok"})
    file.write_text(both := json.dumps(groups(a=a, b=b)))
    eventually(lambda: watcher.states() == {"a": "ok", "b": "ok"})

    for text, cause in ((both[:-30], "truncated"), ("[]", "has become empty"), (None, "No such")):
        file.unlink() if text is None else file.write_text(text)
        eventually(lambda cause=cause: cause in watcher.get("/report"))
        assert json.loads(watcher.get("/report"))["verdict"] == "unknown"
        assert watcher.states().keys() == {"a", "b"}

    file.write_text(json.dumps(groups(b=b)))
    eventually(lambda: watcher.states() == {"b": "ok"})
    eventually(lambda: json.loads(watcher.get("/report"))["verdict"] == "ok")
    assert "the list was read again: 1 live target" in watcher.log


def test_neither_a_deleted_file_nor_a_restart_shrinks_the_fleet_silently(serve, watch):
    for name in "ab":
        Path(f"{name}.json").write_text(json.dumps(groups(**{name: serve(live(name))})))
    first = watch("@*.json", "--state-dir=state", "--expect-gpus=8")
    ledger = Path("state/ledger.json")
    eventually(lambda: ledger.exists() and '"b"' in ledger.read_text())
    Path("b.json").unlink()
    assert "b.json is gone" in first.wait_for(code="list-unusable")["detail"]
    first.kill()
    watch("@*.json", "--state-dir=state").wait_for(event="removed", node="b")

    Path("b.json").touch()
    result = audit("@a.json", "@b.json", "--quick")
    assert (result.code, problems(result.report)) == (3, {"list-unusable": "b.json has no target"})


def test_sighup_reads_an_http_sd_server_again(serve, watch):
    a, b = serve(live("a")), serve(live("b"))
    answers = [response(json.dumps(groups(a=a)).encode())]
    server = serve(lambda *_: answers[-1])
    Path("token").write_text("for-the-list")
    url = f"@http://{server.target}/sd?secret=hunter2"
    watcher = watch(url, "--list-bearer-token-file=token", "--state-dir=state")
    eventually(lambda: [*watcher.states()] == ["a"])

    answers.append(response(status=503))
    watcher.process.send_signal(signal.SIGHUP)
    assert "HTTP 503; the last 1 target" in watcher.wait_for(code="list-unusable")["detail"]
    answers.append(response(json.dumps(groups(a=a, b=b)).encode()))
    watcher.process.send_signal(signal.SIGHUP)
    eventually(lambda: [*watcher.states()] == ["a", "b"], 30)
    assert "Bearer for-the-list" in server.requests[0]
    assert "for-the-list" not in "".join(a.requests)
    assert "hunter2" not in watcher.log + watcher.get("/report")


def test_ansibles_groups_and_variables_are_labels(serve):
    a, b = serve(live("a")), serve(live("b"))
    Path("hosts.ini").write_text(
        f"[h100]\ngpu-a gpuvigil_port={a.port}\n[a100]\ngpu-b gpuvigil_port={b.port} rack=7\n"
        "[gpus:children]\nh100\na100\n[web]\nwww gpuvigil_port=1\n"
        "[all:vars]\nansible_host=127.0.0.1\ngpuvigil_expect_gpus=8\n"
    )
    env = {"PATH": f"{Path(GPUVIGIL).parent}:{os.environ['PATH']}", "LC_ALL": "C.UTF-8"}
    env["HOME"] = "/proc/read-only"
    result = audit("@ansible:hosts.ini", "--selector=gpus", "--quick", env=env)
    assert (result.code, [*result.nodes]) == (0, ["gpu-a", "gpu-b"])
    assert [*audit("@ansible:hosts.ini", "-l", "rack=7", "--quick", env=env).nodes] == ["gpu-b"]

    Path("hosts.ini").write_text("[h100\ngpu-a\n")
    assert gpuvigil("audit", "@ansible:hosts.ini", env=env).code == 2


def test_file_sd_as_yaml_from_several_files(serve):
    a, b = serve(live("a")), serve(live("b"))
    Path("a.yml").write_text(f"- targets:\n  - {a.target}\n  labels: {{gpuvigil_expect_gpus: 9}}\n")
    Path("b.yml").write_text(f"# rack 2\n- labels: {{rack: 2}}\n  targets: ['{b.target}']\n")
    nodes = audit("@*.yml", "--quick").nodes
    assert (nodes[a.target]["state"], nodes[b.target]["state"]) == ("blind", "ok")
    assert audit("@*.yml", "--quick", "--selector=rack=3").code != 0


def test_a_list_comes_from_standard_input(serve):
    target = serve(live()).target
    assert [*audit("@-", "--quick", stdin=f"{target}\n".encode()).nodes] == [target]


@pytest.mark.parametrize(
    ("argument", "text", "words"),
    [
        ("@", "", "needs the name of a file"),
        (
            "@list",
            json.dumps([{"targets": ["127.0.0.1:1"], "labels": {"node": it}} for it in "ab"]),
            "a and b have the same address",
        ),
        ("@gone", "", "cannot read gone: No such file"),
        ("@list", '[{"target": ["127.0.0.1:1"]}]', "unknown field `target`"),
        ("@list", '[{"targets": ["/etc/passwd"]}]', "must be HOST or HOST:PORT"),
        ("@list", '{"all": {"hosts": ["a;reboot"]}}', "is not a host name"),
        ("@list", "- targets: [127.0.0.1:1]\n  targets: [127.0.0.1:2]", "is given twice"),
    ],
)
def test_a_bad_list_is_refused(argument, text, words):
    Path("list").write_text(text)
    result = gpuvigil("audit", argument)
    assert (result.code, words in result.err) == (2, True), result.err
