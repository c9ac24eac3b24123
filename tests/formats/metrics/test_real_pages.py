"""The real pages, against the readings in their SOURCES.tsv."""

import csv

import pytest

from gpuvigil.formats.metrics.fields import field_of, value_of
from gpuvigil.formats.metrics.saved_page import read_saved_page
from tests.support.command import audit, problems

# GPUs, MIG instances, fields with a value, and whether any value must change.
READINGS = {
    "a100-mig-parent-and-instance-2x": (1, {"13"}, 17, True),
    "datadog-t4-pod-labels-no-final-newline": (1, set(), 1, False),
    "empty-200": (0, set(), 0, False),
    "help-only": (0, set(), 0, False),
    "l4-idle": (1, set(), 23, True),
    "l40s-idle": (1, set(), 23, True),
    "mig-pod-labels-hostname-is-pod": (1, {"1"}, 1, False),
    "old-2.0-empty-pod-labels": (1, set(), 2, False),
    "old-2.0-sentinel-space-after-comma": (1, set(), 2, False),
    "old-namespace-lowercase-mig": (1, {"1"}, 1, False),
    "t4-busy-no-help-lines": (1, set(), 20, True),
    "vgpu-grid-a100-no-temp-power-energy": (1, set(), 11, False),
    "xid-gauge-zero-err-msg-unknown-error": (1, set(), 2, False),
}


def test_every_sample_has_a_reading(samples):
    assert {path.stem for path in (samples / "metrics").iterdir()} == READINGS.keys()


@pytest.mark.parametrize("name", READINGS)
def test_reading(samples, name):
    count, instances, fields, must_change = READINGS[name]
    path = samples / "metrics" / f"{name}.prom"
    gpus = read_saved_page(path.read_bytes()).gpus.values()
    assert len(gpus) == count
    assert {instance for gpu in gpus for instance in gpu.instances if instance} == instances
    assert sum(len(gpu.values) for gpu in gpus) == fields

    result = audit(path, "--expect-gpus", 1)
    (node,) = result.report["nodes"]
    assert (result.code, [*problems(node)]) == ((0, []) if count else (1, ["exporter-empty"]))
    notes = [finding["code"] for finding in node["findings"] if finding["kind"] == "note"]
    assert notes == (["freshness-unknown"] if count and not must_change else [])


def reference(samples, name):
    return csv.DictReader((samples.parent / "reference" / name).read_text().splitlines())


def test_every_sentinel_is_blank(samples):
    rows = reference(samples, "sentinels.csv")
    assert {value_of(text) for row in rows for text in [*row.values()][1:]} == {None}


def test_renamed_fields_are_the_same_field(samples):
    for row in reference(samples, "fields.csv"):
        if row["name_in_dcgm_4_6"] and row["prom_type"] != "label":
            assert field_of(row["name_in_dcgm_4_6"]) == field_of(row["dcgm_name"])
