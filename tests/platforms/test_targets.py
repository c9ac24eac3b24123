import io
from pathlib import Path

import pytest

from gpuvigil.core.errors import InputError
from gpuvigil.core.model.inventory import SavedPage
from gpuvigil.formats.target_list import read_target_list
from gpuvigil.platforms.targets import MAX_TARGETS, TargetDefaults, TargetList, target_inventory
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page


def nodes(*arguments, lists=(), stdin=b"", **defaults):
    return target_inventory(arguments, lists, TargetDefaults(**defaults), io.BytesIO(stdin))[
        0
    ].nodes


def listed(data):
    return [(node.name, node.expected) for node in nodes(lists=[TargetList("list", data)], gpus=4)]


@pytest.mark.parametrize(
    ("target", "url"),
    [
        ("gpu-a", "http://gpu-a:9400/metrics"),
        ("GPU-a.example:19400", "http://gpu-a.example:19400/metrics"),
        ("gpu-a/metrics", "http://gpu-a:9400/metrics"),
        ("gpu-a:1/x/y?z=1", "http://gpu-a:1/x/y?z=1"),
        ("http://gpu-a:9400/", "http://gpu-a:9400/metrics"),
        ("HTTPS://gpu-a", "https://gpu-a:443/metrics"),
        ("::1", "http://[::1]:9400/metrics"),
        ("[0:0::1]", "http://[::1]:9400/metrics"),
        ("[fd00::1]:80", "http://[fd00::1]:80/metrics"),
    ],
)
def test_addresses(target, url):
    (node,) = nodes(target)
    assert (node.name, node.source.url) == (target, url)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("gone.prom", "cannot read gone.prom: No such file"),
        ("pages/gpu-a", "cannot read pages/gpu-a: No such file"),
        (".", "is a folder"),
        ("gpu-a:http", "not a valid address"),
        ("gpu-a:70000", "out of range"),
        ("gpu-a:0", "neither a URL"),
        ("ftp://gpu-a", "not an http or https"),
        ("a..b", "neither a URL"),
        ("gpu a", "neither a URL"),
        ("", "neither a URL"),
        ("http://[::1", "not a valid address"),
    ],
)
def test_bad_targets(target, cause):
    with pytest.raises(InputError, match=cause):
        nodes(target)


@pytest.mark.parametrize("target", ["http://me:hunter2@gpu-a", "me:hunter2@gpu-a:9400"])
def test_a_password_in_a_target_is_refused_and_not_repeated(target):
    with pytest.raises(InputError, match="--password-file") as error:
        nodes(target)
    assert "hunter2" not in str(error.value)


LIST = "# rack 1\n\ngpu-a 8\n  gpu-b:9400\t2  # small\ngpu-c\nhttp://gpu-a:9400/metrics\ngpu-c\n"


@pytest.mark.parametrize(
    "data",
    [
        LIST.encode(),
        LIST.replace("\n", "\r\n").encode("utf-8-sig"),
        LIST.replace("\n", "\r\n").encode("utf-16"),
        LIST.replace(" ", "\xa0").encode(),
        b'host,gpus\n"gpu-a","8"\ngpu-b:9400;2\ngpu-c,\n,\n',
    ],
)
def test_lists(data):
    assert listed(data) == [("gpu-a", 8), ("gpu-b:9400", 2), ("gpu-c", 4)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"gpu-a\ngpu-b eight\n", "list, line 2: 'gpu-b eight' is neither"),
        (b"gpu-a 0\n", "line 1: a count of GPUs is 1 to 1024"),
        (b"gpu-a 9400\n", "a port follows a colon"),
        (b"gpu-a 8\ngpu-a:9400 4\n", "with 8 GPUs and again with 4"),
        (b"@list\n", "neither another list"),
        (b"\x7fELF\2\1\1\0\0\0" * 99, "binary data"),
        (b"".join(b"n%d\n" % n for n in range(MAX_TARGETS + 1)), "limit of 20,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_lists(data, cause):
    with pytest.raises(InputError, match=cause):
        listed(data)


def test_pages_come_from_files_and_standard_input():
    Path("my page").write_bytes(render_page(gpus_of("a", 2), 0))
    found = nodes("my page", "./my page", "-", stdin=render_page(gpus_of("b", 3), 0))
    assert all(isinstance(node.source, SavedPage) for node in found)
    assert [len(node.source.result.gpus) for node in found] == [2, 3]


def test_in_a_list_no_file_stands_in_for_a_host():
    Path("gpu-a").write_bytes(render_page(gpus_of("a"), 0))
    live, saved = nodes(lists=[TargetList("list", b"gpu-a\n./gpu-a\n")])
    assert live.source.url == "http://gpu-a:9400/metrics"
    assert isinstance(saved.source, SavedPage)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Node name;GPUs\nb1;2,00\nb2;16.0\nGrand total;18", [("b1", 2), ("b2", 16)]),
        ("Server\nb1\nserver", [("b1", 4), ("server", 4)]),
        ("b[08-10]:9500 2", [("b08:9500", 2), ("b09:9500", 2), ("b10:9500", 2)]),
        ('"r[1,3]-b",2\n[::1]', [("r1-b", 2), ("r3-b", 2), ("[::1]", 4)]),
    ],
)
def test_lists_from_a_spreadsheet_or_from_slurm(text, expected):
    assert listed(text.encode()) == expected


@pytest.mark.parametrize("text", ["b1,2.5", "b[1-99999999]", "b[3-1]", ",8"])
def test_a_count_or_a_range_that_makes_no_sense_names_its_line(text):
    with pytest.raises(InputError, match="line 1"):
        listed(text.encode())


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("gpu-node\ngpu-node2", ["gpu-node", "gpu-node2"]),
        ("INTERNAL-IP\nb1", ["b1"]),
        ("PrivateIpAddress,GPUs\nb1,8\n,8\nAll,8", ["b1"]),
    ],
)
def test_titles_and_totals_are_told_from_hosts(text, hosts):
    assert [it.target for it in read_target_list(text.encode())] == hosts
