"""In a real browser."""

import pytest
from msgspec.structs import replace

from gpuvigil.report.html import render_html
from gpuvigil.report.summary import GpuDisplayState
from tests.support.browser import browser_page
from tests.support.reports import hostile_report, mixed_report


@pytest.fixture
def show(tmp_path):
    """Open a report, run `check` on it, and see that it fits the width and fetches nothing."""

    def show(report, check, width=1280):
        path = tmp_path / "report.html"
        path.write_text(render_html(report), encoding="utf-8")
        with browser_page(width) as (page, requests):
            page.goto(path.as_uri())
            check(page)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert requests == [path.as_uri()]

    return show


def test_each_state_has_its_own_sign(show):
    def check(page):
        assert page.inner_text("h1").startswith("FAILING 60 of 88 GPUs proven")
        cells = page.eval_on_selector_all(
            "main i", "all => all.map(i => [i.className, i.innerText])"
        )
        assert len(cells) == 88
        signs = dict(cells)
        assert signs.keys() >= {mark.name.lower() for mark in GpuDisplayState} - {
            "away",
            "unscraped",
        }
        assert len(set(signs.values())) == len(signs)
        page.click("#troubled a:text('exporter-empty')")
        assert "empty-1, empty-2" in page.inner_text(":target")

    show(mixed_report(), check, width=375)


@pytest.mark.slow
def test_2000_nodes_stay_readable(show):
    def check(page):
        assert page.locator("main i").count() == 16_000
        assert page.locator("#troubled b:visible").count() == 7
        assert page.locator("#troubled").bounding_box()["y"] < 300
        assert page.locator("#healthy").bounding_box()["height"] < 1200

    show(mixed_report(healthy=1992), check)


def test_markup_in_a_label_stays_text(show):
    def check(page):
        assert page.locator("img, script, td b").count() == 0
        assert page.title().startswith("FAILING")
        text = page.inner_text("body")
        assert "<img src=x onerror=document.title=1>'\"\\x1b[2J\\x9b\\u202e[red]{{7*7}}" in text
        assert "<img src=x" in page.get_attribute("main i.faulty", "title")

    show(hostile_report(), check)


def test_a_missing_gpu_is_drawn_at_its_index(show):
    report = mixed_report()
    node = next(it for it in report.nodes if it.state == "ok" and not it.checks.found)
    node = replace(node, devices=tuple(it for it in node.devices if it.index not in ("0", "5")))

    def check(page):
        cells = page.eval_on_selector_all("main i", "all => all.map(i => i.className)")
        assert [index for index, it in enumerate(cells) if it == "missing"] == [0, 5]

    show(replace(report, nodes=(node,)), check)
