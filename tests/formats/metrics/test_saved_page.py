import gzip
import textwrap

import pytest

from gpuvigil.core.model.scrape import GPU_UTIL, Failure, Page
from gpuvigil.formats.metrics.saved_page import read_saved_page
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page

PAGE = render_page(gpus_of("a", 2), 0).decode()
CURL = "curl -s localhost:9400/metrics"
HEADERS = "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: {}\r\n\r\n"

WAYS_TO_SAVE = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
    "a bare prompt": lambda text: f"$ {CURL}\n{text}$ ".encode(),
    "a root prompt": lambda text: f"root@gpu-a:~# {CURL}\n{text}root@gpu-a:~#".encode(),
    "a Red Hat prompt": lambda text: f"(base) [me@gpu-a ~]$ {CURL}\n{text}".encode(),
    "a Windows prompt": lambda text: f"PS C:\\Users\\me> {CURL}\n{text}".encode(),
    "a prompt with grep": lambda text: f"$ {CURL} | grep -v 'x{{a=\"b\"}}'\n{text}".encode(),
    "curl -i": lambda text: (HEADERS.format(len(text)) + text).encode(),
    "curl -iL": lambda text: (
        f"HTTP/2 302\nlocation: /m\n\n{HEADERS.format(len(text))}{text}".encode()
    ),
    "curl -v": lambda text: f"* Trying\n> GET /\n>\n< HTTP/1.1 200 OK\n< A: b\n<\n{text}".encode(),
    "indented": lambda text: textwrap.indent(text, " \t\xa0").encode(),
    "blank lines": lambda text: text.replace("\n", "  \n\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "fenced": lambda text: f"```\n{text}```\n".encode(),
    "grep's colours": lambda text: text.replace(
        "UUID", "\x1b[01;31m\x1b[KUUID\x1b[m\x1b[K"
    ).encode(),
    "a prompt right after it": lambda text: f"{text.rstrip()}dcgm_admin@gpu-a:~$ \n".encode(),
    "curl's progress": lambda text: (
        f"  % Total\n Dload  Upload\n\r  0  0 --:--:-- 0\n{text}".encode()
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("text", [PAGE, ""], ids=["full", "empty"])
def test_it_reads_like_a_clean_page(way, text):
    clean = read_saved_page(text.encode())
    assert isinstance(clean, Page)
    assert len(clean.gpus) == (2 if text else 0)
    assert read_saved_page(WAYS_TO_SAVE[way](text)) == clean


def test_a_cut_inside_a_line_is_said_to_be_one():
    start = PAGE.index(f"# HELP {GPU_UTIL}")
    for end in range(start + 1, PAGE.index("# HELP", start + 1)):
        line = PAGE[:end].rpartition("\n")[2]
        result = read_saved_page(PAGE[:end].encode())
        # These cannot be told from a page that ends there.
        if line and not ('gpu="1"' in line and "} " in line and line[-1].isdigit()):
            assert isinstance(result, Failure), line
            assert "cut off" in result.reason


@pytest.mark.parametrize(
    "text",
    [
        PAGE[:700] + "curl: (18) transfer closed\n$ ",
        PAGE[PAGE.index("modelName") + 14 :],
        HEADERS.format(len(PAGE)) + PAGE[: PAGE.index("# HELP", 2000)],
    ],
    ids=["before curl's error", "at the top", "short of its Content-Length"],
)
def test_other_cuts(text):
    assert "cut off" in read_saved_page(text.encode()).reason


@pytest.mark.parametrize(("status", "code"), [(401, "no-access"), (500, "exporter-down")])
def test_a_saved_status_counts(status, code):
    assert read_saved_page(f"HTTP/1.1 {status} No\n\nsorry\n".encode()).code == code


@pytest.mark.parametrize("prefix", ["gpu-a: ", "> ", "     1\t"])
def test_rows_behind_a_prefix_are_no_empty_page(prefix):
    assert (
        "other text before them" in read_saved_page(textwrap.indent(PAGE, prefix).encode()).reason
    )


def test_a_list_of_targets_is_no_empty_page():
    assert "put @ before its name" in read_saved_page(b"gpu01 8\ngpu02:9400 8\n").remedy


def test_curls_own_error_is_no_empty_page():
    failure = read_saved_page(f"$ {CURL}\ncurl: (7) Failed to connect\n".encode())
    assert failure.code == "not-metrics"
    assert "Failed to connect" in failure.reason
