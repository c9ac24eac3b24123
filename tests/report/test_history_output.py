import csv
import io
import json
import tarfile

import pytest

from gpuvigil.core.history.incident import Action, GpuFacts, Incident, Workload
from gpuvigil.core.history.query import Question, answer
from gpuvigil.core.history.stored import VERSION, Head, History
from gpuvigil.node.server import Request
from gpuvigil.report.access import is_trusted
from gpuvigil.report.bundle import Bundle, archive
from gpuvigil.report.history.data import history_csv, history_json
from gpuvigil.report.history.table import history_table
from gpuvigil.report.html import render_history
from gpuvigil.report.times import Stamps


def answer_with(text):
    incidents = [
        Incident(
            *(text, text, "gpu", start, text, GpuFacts(*[text] * 6)),
            pool=text,
            end=start + 1,
            ending=text,
            workloads=(Workload(text, True),),
            workloads_error=text,
            process=text,
            kernel_lines=(text,),
            actions=(Action(1, text, text),),
        )
        for start in (1, 100)
    ]
    return answer(History(Head(VERSION, 0, 0, 0), tuple(incidents)), Question(), 1000)


@pytest.mark.parametrize(
    "text", ["=cmd()", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", 'a",=1\n=2', "\uff1d1"]
)
def test_no_cell_is_a_formula(text):
    head, *rows = csv.reader(io.StringIO(history_csv(answer_with(text), Stamps())))
    assert [len(row) for row in rows] == [len(head)] * 2
    assert all(cell.isprintable() for cell in rows[0])
    assert not [cell for cell in rows[0] if cell.strip().startswith(tuple("=+-@\uff1d"))]
    assert rows[0][head.index("process")].endswith(text[-1])


def test_markup_and_control_codes_stay_text():
    found = answer_with("<script>\x1b[2J")
    assert "<script" not in render_history(found, Stamps())
    for text in (history_table(found, Stamps(), whole=True), history_json(found, Stamps())):
        assert text.replace("\n", "").isprintable()
    assert json.loads(text)["incidents"][0]["workloads"] == ["<script>\x1b[2J"]


@pytest.mark.parametrize(
    "name", ["../../etc/x", "/abs", "a\\..\\b", "..", "x\n" * 500, "http://h:1/m"]
)
def test_no_name_can_steer_a_path_in_the_bundle(name, tmp_path):
    data = archive(Bundle(name, 0, files={f"{name} log.txt": "text"}), [])
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        paths = [it.split("/") for it in tar.getnames()]
    assert [len(it) for it in paths] == [2, 2]
    assert paths[0] == [paths[1][0], "SUMMARY.txt"]
    assert not any(".." in part or "\\" in part or not part for it in paths for part in it)


@pytest.mark.parametrize(
    ("peer", "headers", "trusted"),
    [
        ("127.0.0.1", "Host: localhost:9401", True),
        ("::1", "Host: [::1]:8080", True),
        ("10.0.0.7", "Host: localhost:9401", False),
        ("127.0.0.6", "Host: localhost:9401", False),
        ("127.0.0.1", "Host: localhost.example", False),
        ("127.0.0.1", "Host: localhost\r\nX-Forwarded-For: 10.0.0.7", False),
        ("10.0.0.7", "Authorization: Bearer token", True),
        ("10.0.0.7", "Authorization: Basic YW55OnRva2Vu", True),
        ("10.0.0.7", "Authorization: Bearer toke", False),
        ("10.0.0.7", "Authorization: Basic \xff", False),
    ],
)
def test_who_may_see_workloads(peer, headers, trusted):
    request = Request(peer)
    request.feed(f"GET / HTTP/1.1\r\n{headers}\r\n\r\n".encode("latin-1"))
    assert is_trusted(request, b"token") == trusted
    assert is_trusted(request, None) == (trusted and "Host" in headers)
