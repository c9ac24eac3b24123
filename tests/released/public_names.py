"""Lists the public names of a release, by running it. To pin those of `release.COMMIT`, run
`python -m tests.released.public_names`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.released.release import SAMPLES, sample, unpack
from tests.support.agent import Agent
from tests.support.command import audit, gpuvigil
from tests.support.nvml.machine import Machine
from tests.support.waiting import eventually
from tests.support.watcher import Watcher

_PRINT_OPTIONS = """
import click
from gpuvigil.cli.main import main

top = click.Context(main, info_name="gpuvigil", **main.context_settings)
for name in main.list_commands(top):
    command = main.get_command(top, name)
    context = click.Context(command, top, name)
    for option in (it for it in command.params if isinstance(it, click.Option)):
        own = f"{context.auto_envvar_prefix}_{option.name}".upper()
        default = option.get_default(context)
        if isinstance(default, str | int | float) and not option.is_flag:
            print(name, max(option.opts, key=len), "=", option.type_cast_value(context, default))
        for word in (*option.opts, *(option.envvar or [own])):
            print(name, word)
        for choice in getattr(option.type, "choices", ()):
            print(name, max(option.opts, key=len), choice)
"""
# These map names of the user's to values.
_BY_NAME = ("gpus", "marks", "evidence")


def public_names(source, env, folder):
    """`source` is the release's checkout, and `env` makes `gpuvigil` run it."""
    options = subprocess.check_output(
        [sys.executable, "-c", _PRINT_OPTIONS], env=os.environ | env, text=True
    )
    values = yaml.safe_load((source / "deploy/helm/gpuvigil/values.yaml").read_text())
    alerts = yaml.safe_load((source / "deploy/alerts.yaml").read_text())["groups"]
    names = {
        *(f"option {line}" for line in options.splitlines()),
        *_keys("chart ", values),
        *(f"rule {it.get('alert') or it['record']}" for group in alerts for it in group["rules"]),
    }
    return sorted(names.union(_of_running_programs(env, folder)))


def _of_running_programs(env, folder):
    machine, state = Machine(folder / "node-a", gpus=2), folder / "state"
    state.mkdir()
    (state / "ledger.json").write_text(sample("ledger-2.json"))
    on_ledger = (f"--state-dir={state}",)
    yield from _keys(
        "status ", json.loads(gpuvigil("status", "--format=json", *on_ledger, env=env).out)
    )
    with Agent(machine, env=env) as agent, Watcher(agent.target, *on_ledger, env=env) as watch:
        agent.ready()
        machine.log_xid(0, 43)
        machine.log_xid(1, 119)
        yield from _keys("event ", watch.wait_for(event="raised", code="xid"))
        yield from _keys("event ", watch.wait_for(event="refused"))
        eventually(lambda: watch.metric("nodes", state="faulty"))
        yield from _keys("agent report ", agent.report())
        yield from _keys("report ", json.loads(audit(agent.target, "--quick", env=env).out))
        yield from _metrics("agent metric ", agent.text())
        yield from _metrics("watch metric ", watch.get("/metrics"))
    xids = gpuvigil("xid", "--format=json", machine.kernel_log, env=env)
    yield from _keys("xid ", json.loads(xids.out))


def _keys(prefix, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(prefix, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}{key}"
            if not (prefix.startswith("status") and key in _BY_NAME):
                yield from _keys(f"{prefix}{key}.", item)


def _metrics(prefix, page):
    for family in text_string_to_metric_families(page):
        for row in family.samples:
            yield f"{prefix}{row.name} {family.type}"
            yield from (f"{prefix}{row.name} {label}=" for label in row.labels)
            for label in row.labels.keys() & {"link", "state", "code", "reason", "action"}:
                yield f"{prefix}{row.name} {label}={row.labels[label]}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as release, tempfile.TemporaryDirectory() as folder:
        found = public_names(Path(release), unpack(Path(release)), Path(folder))
    (SAMPLES / "public-names.txt").write_text("".join(f"{name}\n" for name in found))
