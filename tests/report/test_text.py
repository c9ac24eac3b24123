import json

import jsonschema
import pytest

from gpuvigil.report.json import render_json
from gpuvigil.report.table import render_table
from tests.support.command import SCHEMA
from tests.support.reports import HOSTILE, hostile_report, mixed_report


def test_the_table_leads_with_the_verdict_groups_and_folds():
    table = render_table(mixed_report(healthy=100))
    assert table.startswith(
        "FAILING  836 of 864 GPUs proven, 1 more exported, 1 GPU degraded "
        "(freshness and Prometheus were not checked)\n"
        "108 nodes: 1 faulty, 4 blind, 1 unknown, 102 ok."
    )
    assert "  empty-1, empty-2  the page has no GPU on it" in table
    assert table.count("exporter-empty") == 1
    assert table.endswith("ok-7 and 93 more\n")


def test_a_narrow_terminal_never_breaks_a_command():
    assert "`sudo systemctl restart nvidia-dcgm-exporter`" in render_table(mixed_report(), width=30)


@pytest.mark.parametrize("render", [render_table, render_json])
def test_a_label_cannot_steer_the_terminal(render):
    text = render(hostile_report())
    assert text.replace("\n", "").isprintable()
    assert "[red]{{7*7}}" in text


def test_json_fits_its_schema_and_keeps_text_whole():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    jsonschema.validate(json.loads(render_json(mixed_report())), SCHEMA)
    document = json.loads(render_json(hostile_report()))
    assert document["time"] == "2026-01-01T12:00:00Z"
    assert document["nodes"][0]["devices"][0]["model"] == HOSTILE


def test_the_schema_describes_every_key():
    document = json.loads(render_json(mixed_report()))
    node = next(node for node in document["nodes"] if node["name"] == "frozen")
    parts = {"node": node, "counts": node["gpus"], "device": node["devices"][0]}
    for name, part in (parts | {"finding": node["findings"][0]}).items():
        assert part.keys() == set(SCHEMA["$defs"][name]["required"])
    assert document.keys() == set(SCHEMA["required"])
