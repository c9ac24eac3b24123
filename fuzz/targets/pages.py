"""Metrics pages, from their bytes to their GPUs."""

import gzip
import io
import re
from contextlib import suppress

from msgspec.structs import replace

from fuzz.target import received, target
from gpuvigil.core.model.scrape import Page
from gpuvigil.formats.metrics import exposition
from gpuvigil.formats.metrics.fields import is_blank
from gpuvigil.formats.metrics.layout import read_repeated_page
from gpuvigil.formats.metrics.page import parse, read_page
from gpuvigil.formats.metrics.rows import plain_labels, read_row
from gpuvigil.formats.metrics.saved_page import read_saved_page
from gpuvigil.formats.text import MAX_BYTES, UnreadableError, decode, printable, utf8_chunks

PAGE = """\
# HELP DCGM_FI_DEV_GPU_TEMP In C.
# TYPE DCGM_FI_DEV_GPU_TEMP gauge
DCGM_FI_DEV_GPU_TEMP{gpu="0",UUID="GPU-a",modelName="H100"} 41
DCGM_FI_DEV_GPU_TEMP{gpu="1",UUID="GPU-b",modelName="H100"} 2147483632
# HELP DCGM_FI_DEV_POWER_USAGE In W.
# TYPE DCGM_FI_DEV_POWER_USAGE gauge
DCGM_FI_DEV_POWER_USAGE{gpu="0",UUID="GPU-a",modelName="H100"} 71.500000
DCGM_FI_DEV_POWER_USAGE{gpu="1",UUID="GPU-b",modelName="H100"} 6.2e2
"""
ODD_PAGE = """\
dcgm_gpu_temp{uuid="GPU-a",GPU_I_ID="7",pci_bus_id="00000000:3B:00.0",pod="a"b"} NaN 17
DCGM_FI_DEV_FB_USED{nvswitch="0",UUID="x\\n"} 1 # {trace="1"} 2
process_resident_memory_bytes 1e+08
# EOF
"""


@target(
    PAGE, PAGE[:60].encode("utf-16"), "a\rb\r".encode("utf-16-be"), gzip.compress(b"a\n", mtime=0)
)
def text(data):
    with suppress(UnreadableError):
        for chunk in utf8_chunks(io.BufferedReader(io.BytesIO(data))):
            assert isinstance(chunk, bytes)
    with suppress(UnreadableError):
        decoded = decode(data)
        assert len(decoded) <= MAX_BYTES
        assert not {"\x1b", "\n", "\r"} & set(printable(decoded[:4096]))
        return decoded


@target(PAGE.splitlines()[2], *ODD_PAGE.splitlines()[:3])
def rows(data):
    line = received(data)
    written = exposition.labels([("UUID", "GPU-a"), ("pod", line)])
    assert read_row(f"m{{{written}}} 1") == ({"UUID": "GPU-a", "pod": line}, "1")
    inner = line.partition("{")[2].rpartition("}")[0]
    if plain := plain_labels(inner):
        assert read_row(f"m{{{inner}}} 1") == (plain, "1")
    return read_row(line)


@target(PAGE, ODD_PAGE, PAGE + ODD_PAGE)
def page(data):
    """The fast path, which starts at a HELP line, sees what reading line by line sees."""
    if gpus := _gpus_on(read_page(data)):
        assert gpus == parse(re.sub(r"(?m)^# HELP ", "#", decode(data))).gpus
    return gpus


_TABLE = "".join(
    f"# TYPE DCGM_FI_DEV_{name} gauge\n"
    + "".join(f'DCGM_FI_DEV_{name}{{gpu="{n}",UUID="GPU-{n}"}} {40 + n}\n' for n in range(2))
    for name in ("GPU_TEMP", "POWER_USAGE", "SM_CLOCK", "FB_USED", "XID_ERRORS")
)


@target(_TABLE, _TABLE + "process_resident_memory_bytes 1e+08\n", _TABLE + ODD_PAGE)
def repeated_page(data):
    """After a page with the same labels and other numbers, it reads as it does alone."""
    earlier = read_repeated_page(re.sub(rb"\} .*", b"} 7", data))
    result = read_repeated_page(data)
    assert (replace(result, layout=None) if isinstance(result, Page) else result) == read_page(data)
    return earlier and _gpus_on(result)


@target(
    f"me@login:~$ curl -i node:9400/metrics\nHTTP/1.1 200 OK\nContent-Length: 400\n\n{PAGE}",
    f"* Connected\n< HTTP/1.1 302 Found\n< Location: /m\n< HTTP/2 200\n<\n{PAGE[:-1]}me@login:~$ ",
    f"PS C:\\> wget node\n  % Total\n\x1b[01;31m\x1b[K{ODD_PAGE}",
)
def saved_page(data):
    return _gpus_on(read_saved_page(data))


def _gpus_on(result):
    gpus = result.gpus if isinstance(result, Page) else {}
    for uuid, gpu in gpus.items():
        assert uuid == gpu.uuid != ""
        assert not any(map(is_blank, gpu.values.values()))
    return gpus
