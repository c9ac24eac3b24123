"""Compares our `page-rejected` with what a real Prometheus does."""

import random

from gpuvigil.core.model.scrape import Failure
from gpuvigil.formats.metrics.page import read_page
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page
from tests.support.prometheus import job, prometheus, query
from tests.support.servers import response

LINES = render_page(gpus_of("a", 2), 0).splitlines()[:16]
VALUES = (
    b"N/A|Not Supported|ERROR - FAILED TO CONVERT TO STRING|[1 2]|0x10|1_000|1,5|1e3|1E+400|-0|+1"
    b"|.5|5.|NaN|nan|+Inf|-inf|Infinity|+NaN|1 1767225600000|1 1.5|1 2 3|1 |1\r|\t1|1 # note||"
    b"\xd9\xa1|1e|true"
).split(b"|")
LABELS = (
    b'pod="a",pod="b"|pod="a",pod="a"|pod="",pod=""|pod="",pod="b"|pod="a",pod=""|gpu="9"|job="a"'
    b'|job="a",job="b"|instance="a",instance="b"|__name__="x"|a.b="c"|a-b="c"|1a="c"|a=b|a="b'
    b'|a="b"c"|a="b\\"c"|a="b\\"|a="\\q"|a="\xff"|a="\xc3\xa9"|a = "b"|a="b",|a="b",,'
    b'|a="b" c="d"|a="}"|a="\t"|\xc3\xa9="b"|a:b="c"|_="b"'
).split(b"|")
WHOLE_LINES = (
    b"# TYPE x label|# TYPE x Gauge|# TYPE x gauge |# TYPE x|# TYPE x untyped|# TYPE x info"
    b"|# TYPE x gauge\r|#TYPE x label|# type x label|# HELP x \xff|# HELP x a\\q|# \xff|#|# EOF"
    b'| |\r|  x 1|x|x{} 1|x{a="b"}1|x {a="b"} 1|x.y 1|x-y 1|1x 1|x:y 1|level=warn msg=slow'
    b'|\xef\xbb\xbfx 1|x 1 2|x{a="b"} 1 2 3'
).split(b"|")


def with_value(row, value):
    return row.rpartition(b" ")[0] + b" " + value


def with_label(row, label):
    return row.replace(b"} ", b"," + label + b"} ")


def with_line(row, line):
    return row + b"\n" + line


def pages():
    """Each change alone, and then random pairs of them."""
    dice = random.Random(0)
    kinds = ((with_value, VALUES), (with_label, LABELS), (with_line, WHOLE_LINES))
    changes = [(change, text) for change, texts in kinds for text in texts]
    rows = [at for at, line in enumerate(LINES) if not line.startswith(b"#")]
    for chosen in ([], *([it] for it in changes), *(dice.sample(changes, 2) for _ in range(60))):
        lines = LINES.copy()
        for at, (change, text) in zip(dice.sample(rows, len(chosen)), chosen, strict=True):
            lines[at] = change(lines[at], text)
        yield [text for _, text in chosen], b"\n".join(lines) + b"\n"
    yield ["no last newline"], b"\n".join(LINES)
    yield ["CRLF"], b"\r\n".join(LINES) + b"\r\n"
    yield ["BOM"], b"\xef\xbb\xbf" + b"\n".join(LINES) + b"\n"


def objection(page):
    """We also refuse a page with a row that is cut off."""
    result = read_page(page)
    return result.reason if isinstance(result, Failure) else result.rejected


def test_we_agree_with_prometheus(tmp_path, serve):
    made = [*pages()]
    kind = "Content-Type: text/plain; version=0.0.4\r\n"
    server = serve(lambda request, _: response(made[int(request.split()[1][1:])][1], 200, kind))
    targets = [
        {"targets": [server.target], "labels": {"__metrics_path__": f"/{at}", "page": str(at)}}
        for at in range(len(made))
    ]
    with prometheus(tmp_path, [job("pages", static_configs=targets)]) as (url, _):
        ups = query(url, "max_over_time(up[5m])")
    dropped = {int(it["metric"]["page"]): it["value"][1] == "0" for it in ups}
    assert len(dropped) == len(made)
    assert 0.3 < sum(dropped.values()) / len(made) < 0.9
    differences = [
        (changes, ours)
        for at, (changes, page) in enumerate(made)
        if bool(ours := objection(page)) != dropped[at]
    ]
    assert differences == []
