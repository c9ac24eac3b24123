"""Agents and watches are upgraded at different times, and programs rely on our public names."""

import json

import pytest

from tests.released.public_names import public_names
from tests.released.release import sample, unpack
from tests.support.command import ROOT, gpuvigil
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release")) or pytest.skip("git's history is not here")


def test_every_public_name_and_default_is_still_there(tmp_path):
    old = sample("public-names.txt").splitlines()
    # This option has no default of its own, so that a policy file can give one.
    budget = json.loads(gpuvigil("policy", "--format=json").out)["budgets"]["quarantine"]
    of_policy = f"option watch --max-quarantine-percent = {float(budget.removesuffix('%'))}"
    assert sorted(set(old).difference(public_names(ROOT, {}, tmp_path), [of_policy])) == []


@pytest.mark.parametrize("old", ["agent", "watch"])
def test_a_signed_fault_passes_between_releases(released, old, machine, agent, watch, tmp_path):
    (key := tmp_path / "key").write_text("k" * 32)
    running = agent(machine, f"--key-file={key}", env=released if old == "agent" else {}).ready()
    arguments = running.target, f"--key-file={key}", f"--state-dir={tmp_path}/watch"
    watching = watch(*arguments, env=released if old == "watch" else {})
    eventually(lambda: watching.states() == {running.target: "ok"})

    machine.log_xid(2, 119)
    assert machine.pci(2) in watching.wait_for(event="proposed", code="xid")["detail"]
