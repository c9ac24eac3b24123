"""A page that is read with the layout of an earlier one."""

from dataclasses import replace as changed

import pytest
from msgspec.structs import replace

from gpuvigil.core.model.scrape import Page
from gpuvigil.formats.metrics.layout import read_repeated_page
from gpuvigil.formats.metrics.page import read_page
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page

GPUS = gpus_of("a")
MEMORY = b"process_resident_memory_bytes %d\n"


def read_after(earlier, data):
    """Return the page, once it has proved the same as the general reader's."""
    kept = read_repeated_page(earlier)
    page = read_repeated_page(data)
    assert (replace(page, layout=None) if isinstance(page, Page) else page) == read_page(data)
    return kept, page


def test_new_values_are_read_with_the_same_layout():
    kept, page = read_after(render_page(GPUS, 1) + MEMORY % 1, render_page(GPUS, 2) + MEMORY % 2)
    assert (page.layout is kept.layout, bool(page.layout.shape), page.resident_bytes) == (
        True,
        True,
        2,
    )
    assert page.gpus != kept.gpus


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"} 1980\n", b"} 2147483632\n"),
        (b"} 1980\n", b"} NaN\n"),
        (b"} 1980\n", b"} 1980\r\n"),
        (b"} 1980\n", b"} 1980 17\n"),
        (b"} 1980\n", b"} 19,80\n"),
        (b"} 1980\n", b"} \n"),
        (b"} 1980\n", b"} 1e999\n"),
        (b" gauge\n", b" guage\n"),
        (b'gpu="3"', b'gpu="9"'),
        (b"DCGM_FI_DEV_ENC_UTIL{", b"DCGM_FI_DEV_XID_ERRORS{"),
    ],
)
def test_any_other_change_is_seen(old, new):
    data = render_page(GPUS, 1)
    assert old in data
    read_after(data, data.replace(old, new, 1))
    read_after(data.replace(old, new, 1), data)


@pytest.mark.parametrize("settings", [{"mig_instances": 2}, {"pods": ("x", "y")}])
def test_several_rows_for_one_value(settings):
    gpus = [changed(it, **settings) for it in GPUS]
    data = render_page(gpus, 1)
    head, _, tail = data.rpartition(b"} 1980\n")
    read_after(data, head + b"} 1999\n" + tail)


def test_real_pages(samples):
    pages = [it.read_bytes() for it in samples.rglob("*.prom")]
    assert len(pages) > 10
    for data in pages:
        read_after(data, data)
        read_after(data, data.replace(b"} 0\n", b"} 3\n"))
