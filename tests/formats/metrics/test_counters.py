import pytest

from gpuvigil.formats.metrics.counters import read_counters
from gpuvigil.formats.tables import packaged_text
from gpuvigil.formats.text import UnreadableError, decode
from gpuvigil.node.agent.metrics.field_selection import select

CLEAN = "DCGM_FI_DEV_GPU_TEMP, gauge, Heat, in C.\nDCGM_FI_DRIVER_VERSION, label, Driver\n"


def rows(text):
    return [(it.name, it.type) for it in read_counters(text)[0]]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(", ", ";"),
        CLEAN.replace(", ", "\t"),
        CLEAN.replace(", ", "\t,\t"),
        CLEAN.replace("\n", ",,,\n,,,\n   \n"),
        CLEAN.replace("gauge", "Gauge").replace(", Driver", ""),
        CLEAN.replace("Heat, in C.", '"Heat,\nin C."'),
        f'  # an indented comment, with a " in it\n"# one, quoted",,\n{CLEAN}',
        f"Our counters\nfield,type,help\n{CLEAN}",
        CLEAN.replace("DCGM", ",DCGM"),
        CLEAN + CLEAN,
    ],
)
def test_as_people_edit_it(text):
    assert rows(text) == [("DCGM_FI_DEV_GPU_TEMP", "gauge"), ("DCGM_FI_DRIVER_VERSION", "label")]


def test_a_comma_in_the_help_text():
    assert read_counters(CLEAN)[0][0].help == "Heat, in C."


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no metric"),
        ("DCGM_FI_DRIVER_VERSION, label, x", "names no metric"),
        (
            CLEAN + "DCGM_FI_DEV_FB_USED, gage, x",
            'line 3: the type of DCGM_FI_DEV_FB_USED is "gage"',
        ),
        (CLEAN + "DCGM_FI_DEV_FB_USED gauge x", "line 3: .* is not a field name"),
        (CLEAN + "FI_DEV_FB_USED, gauge, x", "line 3: .* is not a field name"),
        (CLEAN.replace("Heat", '"Heat'), "line 1 has a quote that is not closed"),
    ],
)
def test_what_is_refused(text, cause):
    with pytest.raises(UnreadableError, match=cause):
        read_counters(text)


def test_the_real_files(samples):
    found = {it.name: read_counters(decode(it.read_bytes())) for it in samples.glob("counters/*")}
    assert {name: len(counters) for name, (counters, _) in found.items()} == {
        "default-counters.csv": 26,
        "dcp-metrics-included.csv": 26,
        "1.x-compatibility-metrics.csv": 20,
        "eks-cloudwatch-addon.csv": 11,
        "user-double-comma-comments.csv": 6,
    }
    assert not any(select(counters).left_out for counters, _ in found.values())
    # The file for 1.x has two of its rows twice.
    assert [it.split()[2] for _, warnings in found.values() for it in warnings] == ["repeats"] * 2
    default = (samples / "counters/default-counters.csv").read_text()
    assert rows(packaged_text("default_counters.csv")) == rows(default)
