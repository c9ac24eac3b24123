"""The agent's report, and what the audit and the watch make of it."""

import json
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import msgspec
import pytest

from gpuvigil.core.model.agent_report import AgentReport
from gpuvigil.formats.agent_report import read_report
from gpuvigil.formats.text import UnreadableError
from gpuvigil.sim.agent import SimAgent
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.host import SimHost
from tests.support import servers
from tests.support.command import ROOT, audit, problems
from tests.support.nvml.machine import GPU_IS_LOST, HANG, Machine
from tests.support.waiting import eventually

SCHEMA = json.loads((ROOT / "docs/agent-report.schema.json").read_text())
KEY = "0123456789abcdef0123456789abcdef"


def node_of(result):
    return result.report["nodes"][0]


def codes(result):
    return [finding["code"] for finding in node_of(result)["findings"]]


def definitions(schema):
    """The order within `anyOf` means nothing, and differs between versions of msgspec."""

    def in_order(part):
        return part | {"anyOf": sorted(part["anyOf"], key=str)} if "anyOf" in part else part

    return json.loads(json.dumps(schema["$defs"], sort_keys=True), object_hook=in_order)


def test_the_published_schema_is_that_of_the_report(machine, agent):
    assert definitions(msgspec.json.schema(AgentReport)) == definitions(SCHEMA)
    running = agent(machine).ready()
    machine.log_xid(0, 43)
    machine.log_xid(1, 79)
    eventually(running.faults)
    jsonschema.validate(running.report(), SCHEMA)


def test_a_long_poll_waits_for_news_and_only_for_news(machine, agent):
    running = agent(machine).ready()
    eventually(lambda: "version-skew" in running.report()["checks"]["traits"])
    running.sample(3)
    sequence = running.report()["sequence"]

    def ask(after, wait):
        return json.loads(running.request(f"/v1/report?after={after}&wait={wait}").body)

    assert ask(sequence - 1, 60)["sequence"] == ask(sequence, 0.1)["sequence"] == sequence
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(ask, sequence, 60)
        running.sample(3)
        assert not waiting.done()
        machine.log_xid(5, 79)
        assert waiting.result()["faults"][0]["gpu"] == machine.uuids[5]


def test_an_audit_does_not_wait_for_a_second_sample(machine, agent):
    running = agent(machine, "-c", "1h").ready()
    result = audit(running.target)
    assert (result.code, result.report["not_checked"]) == (0, ["scraped"])
    assert node_of(result)["gpus"] == {"expected": 8, "exported": 8, "fresh": 8, "scraped": None}
    assert running.own("samples_total") == 1


def test_an_audit_names_the_cause(tmp_path, agent):
    machine = Machine(tmp_path / "host", loaded=False)
    running = agent(machine, "--deadline=1s")
    eventually(lambda: running.driver() == "absent")
    absent = audit(running.target, "--collect-interval=1h")
    assert (absent.code, codes(absent)) == (1, ["driver-not-ready", "exporter-empty"])

    machine.load_module()
    running.ready()
    machine.misbehave(GPU_IS_LOST, gpu=2)
    eventually(running.faults)
    lost = node_of(audit(running.target, "--collect-interval=1h"))
    assert (lost["state"], lost["gpus"]["exported"]) == ("faulty", 7)
    assert (lost["findings"][0]["code"], lost["findings"][0]["gpu"]) == (
        "gpu-lost",
        machine.uuids[2],
    )

    machine.misbehave(HANG)
    machine.misbehave(None, gpu=2)
    eventually(lambda: running.driver() == "hung")
    assert "exporter-hung" in problems(node_of(audit(running.target, "--collect-interval=1h")))


@pytest.mark.parametrize("replayed", [("/metrics",), ("/metrics", "/v1/report")])
def test_what_a_cache_replays_proves_nothing(machine, agent, serve, replayed):
    running = agent(machine, "--deadline=300ms").ready()
    kept = {path: running.request(path).body for path in replayed}
    stale_at = time.time() + running.report()["max_age"]
    eventually(lambda: time.time() > stale_at)

    def cache(request, _):
        path = request.split()[1]
        return servers.response(kept.get(path.partition("?")[0]) or running.request(path).body)

    result = audit(serve(cache).target, "--collect-interval=200ms")
    assert (result.code, codes(result)[0]) == (1, "exporter-frozen")


def test_a_report_must_be_signed_with_the_key_and_about_this_node(machine, agent, serve):
    Path("key").write_text(KEY)
    Path("same").write_bytes(f"{KEY}\r\n".encode("utf-16"))
    Path("other").write_text(KEY[::-1])
    running = agent(machine, "--key-file=key").ready()

    def unheard(key, host="node-a"):
        beside = (serve(servers.live(host)).target, f"--agent-port={running.port}")
        findings = node_of(audit(*beside, f"--key-file={key}", "--collect-interval=1s"))["findings"]
        return [it["evidence"] for it in findings if it["code"] == "agent-unheard"]

    assert unheard("same") == []
    assert unheard("other") == ["the agent's report is not signed with the key in --key-file"]
    assert unheard("same", "node-b") == ["the agent's report is about the GPUs of another node"]


@pytest.mark.parametrize(
    "nonsense",
    [
        {"schema": 2},
        {"expected": 10**18},
        {"interval": 0},
        {"faults": [{"id": "", "code": "xid-seen", "detail": "", "time": 0}]},
    ],
)
def test_a_report_that_makes_no_sense_is_no_report(nonsense):
    report = msgspec.to_builtins(SimAgent(SimHost("a", gpus_of("a"))).report(""))
    assert read_report(json.dumps(report).encode()).expected == 8
    with pytest.raises(UnreadableError):
        read_report(json.dumps(report | nonsense).encode())


@pytest.mark.parametrize("signed", [True, False])
def test_a_frozen_gpu_is_restarted_for_only_on_a_trusted_agents_word(
    machine, agent, serve, watch, signed
):
    Path("key").write_text(KEY)
    running, gpus = agent(machine, "--key-file=key").ready(), gpus_of("node-a")
    page = servers.live(gpus=gpus)

    def exporter(*request):
        gpus[3].frozen = not Path("restarted").exists()
        return page(*request)

    watcher = watch(
        serve(exporter).target,
        *(
            "--repair",
            "--restart-command",
            shlex.join([sys.executable, "-c", "open('restarted', 'w')"]),
        ),
        *("--state-dir=watch", "--collect-interval=300ms", f"--agent-port={running.port}"),
        *["--key-file=key"] * signed,
    )
    watcher.wait_for(**{"action": "cured"} if signed else {"reason": "no-witness"})
    assert Path("restarted").exists() == signed


def test_the_agent_itself_is_never_restarted(machine, agent, watch):
    running = agent(machine).ready()
    watcher = watch(
        running.target, "--repair", "--restart-command=touch restarted", "--state-dir=watch"
    )
    eventually(lambda: [*watcher.states().values()] == ["ok"])
    machine.set(count=7)
    watcher.wait_for(event="raised", code="gpu-missing")
    assert "needs no restart" in watcher.wait_for(reason="not-restartable")["detail"]
    assert not Path("restarted").exists()
