"""The installed command, run as a user runs it."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import jsonschema

ROOT = Path(__file__).parents[2]
GPUVIGIL = str(Path(sys.executable).with_name("gpuvigil"))
SCHEMA = json.loads((ROOT / "docs/report.schema.json").read_text())


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def report(self):
        assert self.out, self.err
        report = json.loads(self.out)
        jsonschema.validate(report, SCHEMA)
        return report

    @property
    def nodes(self):
        return {node["name"]: node for node in self.report["nodes"]}


def gpuvigil(*args, stdin=b"", env=None, prefix=()):
    done = subprocess.run(
        [*prefix, GPUVIGIL, *map(str, args)],
        input=stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=120,
    )
    assert b"Traceback" not in done.stderr, done.stderr.decode()
    return Result(done.returncode, done.stdout.decode(), done.stderr.decode())


def audit(*args, **options):
    return gpuvigil("audit", "--format", "json", *args, **options)


def problems(holder):
    """The findings of a node or a report, as evidence by code, without the notes."""
    return {it["code"]: it["evidence"] for it in holder["findings"] if it["kind"] != "note"}
