"""What the last release stored or sent must open whole, and be written with the same keys."""

import json
import shutil

import msgspec
import pytest

from gpuvigil.app.healthcheck import checkpoint
from gpuvigil.config.healthcheck import read_settings
from gpuvigil.formats.agent_report import read_report
from gpuvigil.formats.slurm.drain_reason import read_reason
from gpuvigil.node.agent.checkpoint import CheckpointFile
from gpuvigil.node.state import StateFolder
from gpuvigil.platforms.kubernetes.actions import owner_annotation
from gpuvigil.storage.ledger_json import read_ledger, unpack_evidence, write_ledger
from tests.released.release import SAMPLES, sample


@pytest.fixture
def state(tmp_path):
    return StateFolder(shutil.copytree(SAMPLES, tmp_path / "state"))


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: it for key, item in items for at, it in leaves(item, (*path, key)).items()}


def assert_holds_all_of(name, written, but=()):
    old, new = leaves(json.loads(sample(name))), leaves(json.loads(written))
    kept = {path: value for path, value in old.items() if path[0] not in but}
    assert {path: new.get(path, "lost") for path in kept} == kept


@pytest.mark.parametrize("name", ["ledger-1.json", "ledger-2.json"])
def test_the_ledger(name):
    ledger = read_ledger(sample(name))
    assert_holds_all_of(name, write_ledger(ledger, now=0), but=["version"])
    assert unpack_evidence(ledger.attempts[0].evidence) == {"page": "text"}


def test_the_ledger_keeps_its_optional_fields():
    ledger = json.loads(sample("ledger-2.json")) | {"intervals": {"gpu-a": 300}}
    ledger["attempts"][0]["release"] = 50.0
    written = leaves(json.loads(write_ledger(read_ledger(json.dumps(ledger)), now=0)))
    assert (written["intervals", "gpu-a"], written["attempts", 0, "release"]) == (300, 50.0)


def test_the_agents_report():
    report = read_report(sample("agent-report.json").encode())
    assert_holds_all_of("agent-report.json", msgspec.json.encode(report))


@pytest.mark.parametrize("name", ["agent.json", "healthcheck-gpus.json"])
def test_the_agents_checkpoint(state, name):
    file = CheckpointFile(state, name)
    file.save(file.load())
    assert_holds_all_of(name, state.read(name))


def test_the_health_checks_checkpoint(state):
    checkpoint.save(state, checkpoint.load(state))
    assert_holds_all_of("healthcheck.json", state.read("healthcheck.json"))


def test_the_health_checks_settings():
    settings = read_settings(SAMPLES / "healthcheck.toml")
    assert (settings.drain, settings.max_quarantine_percent, settings.hold) == (True, 10, 300)


def test_the_pause(state):
    pause = json.loads(sample("pause.json"))
    state.write("pause.json", json.dumps(pause | {"until": 4e9}).encode())
    assert 0 < state.pause_left() < 4e9
    state.pause(60)
    assert pause.keys() <= json.loads(state.read("pause.json")).keys()


def test_the_annotation():
    mark = owner_annotation.read_mark(sample("mark.json"), "gpu-a")
    written = owner_annotation.annotation(mark.name, mark.node, mark.machine, mark.faults)
    assert_holds_all_of("mark.json", written["gpuvigil/mark"])


def test_the_drain_reason():
    drains = [read_reason(line) for line in sample("drain-reasons.txt").splitlines()]
    assert [it.author for it in drains] == ["watch", "healthcheck"]
    faults = read_report(sample("agent-report.json").encode()).faults
    for key in ("id", "code", "xid", "gpu", "pci", "boot", "load"):
        assert {getattr(it.fault, key) for it in drains} == {getattr(it, key) for it in faults}
