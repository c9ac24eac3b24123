import gzip
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from gpuvigil.core.model.scrape import ENERGY, GPU_UTIL, Failure, Page
from gpuvigil.formats.metrics.page import MAX_GPUS, MAX_LINES, read_page
from gpuvigil.formats.metrics.saved_page import read_saved_page
from gpuvigil.sim.gpu import SimGpu, gpus_of
from gpuvigil.sim.page import render_page

LABELS = 'gpu="0",UUID="GPU-a"'


def values(text):
    page = read_page(text.encode())
    assert isinstance(page, Page), page
    return {uuid: dict(gpu.values) for uuid, gpu in page.gpus.items()}


@pytest.mark.parametrize(
    "row",
    [
        'DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-a",Hostname="n"} 42',
        'DCGM_FI_DEV_GPU_UTIL_RATIO{gpu="0",UUID="GPU-a",hostname="n"} 42',
        'dcgm_gpu_utilization{gpu="0",uuid="GPU-a"} 42',
        'dcgm_fi_dev_gpu_util{gpu="0",uuid="GPU-a"} 42.000000',
        'DCGM_FI_DEV_GPU_UTIL{gpu="0", UUID="GPU-a"} 42',
        'DCGM_FI_DEV_GPU_UTIL { UUID = "GPU-a" , } \t 42',
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a"} 4.2e+01',
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a"} 42 1767225600000',
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a"} 42 1767225600.5 # {trace="x"} 7',
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a"} 42 # {trace="x"} 7',
        r'DCGM_FI_DEV_GPU_UTIL{job="a\"} 1 \\",UUID="GPU-a"} 42',
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a",job="a } 1 {b"} 42',
        # Unescaped, as the old template writes them.
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a",job="say "hi", go",pod="p"} 42',
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a",job="C:\\dir\\"} 42',
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a",job="x"} 99 y"} 42',
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a",job="x",UUID="GPU-other"} 42',
        'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a",job="x"y",UUID="GPU-other"} 42',
    ],
)
def test_each_spelling_of_a_row(row):
    declared = f"# HELP {row.partition('{')[0]} Busy.\n{row}\n"
    for text in (row, declared, declared * 2):
        assert values(text) == {"GPU-a": {GPU_UTIL: 42}}


def test_openmetrics_counters_keep_their_name():
    text = f"{ENERGY}_total{{{LABELS}}} 5.0\n{ENERGY}_created{{{LABELS}}} 1.7e9\n# EOF\n"
    assert values(text) == {"GPU-a": {ENERGY: 5}}


@pytest.mark.parametrize(
    "blank",
    [
        *(first + n for first in (2147483632, 9223372036854775792, 2**47) for n in range(4)),
        *("140737488355330.000000", "1.40737488355328e+14", "9.223372036854776e+18", "4294967295"),
        *("<<<NULL>>>", "<<<NOT_SUPPORTED>>>", "NaN", "+Inf", "-Inf"),
    ],
)
def test_a_sentinel_is_no_value(blank):
    for help_line in ("", f"# HELP {GPU_UTIL} Busy.\n"):
        text = f"{ENERGY}{{{LABELS}}} 7\n{help_line}{GPU_UTIL}{{{LABELS}}} {blank}\n"
        assert values(text) == {"GPU-a": {ENERGY: 7}}


@pytest.mark.parametrize("real", [2147483631, 2147483636, 15152422938, 2**47 + 4])
def test_a_large_counter_is_no_sentinel(real):
    assert values(f"{ENERGY}{{{LABELS}}} {real}\n") == {"GPU-a": {ENERGY: real}}


def test_switches_links_and_cpus_are_no_gpus():
    page = read_page(
        b'DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT{nvswitch="0"} 41\n'
        b'DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL{nvlink="1",gpu="0",gpu_uuid="GPU-a"} 9\n'
        b'DCGM_FI_DEV_CPU_UTIL_TOTAL{cpucore="3",cpu="0"} 0.5\n'
        b'DCGM_FI_DEV_GPU_TEMP{gpu="0",UUID="<<<NULL>>>"} 0\n'
        b'nvidia_smi_temperature_gpu{uuid="GPU-a"} 40\n'
    )
    assert page == Page({}, other_dcgm_rows=4, foreign_rows=1)


def test_instances_and_pods_are_one_gpu():
    simulated = SimGpu("a", 3, mig_instances=2, pods=("p", "q"))
    (gpu,) = read_page(render_page([simulated], 0) * 2).gpus.values()
    assert (gpu.uuid, gpu.index, gpu.pci) == (simulated.uuid, "3", "0000:1b:00.0")
    assert gpu.instances.keys() == {"7", "8"}
    assert gpu.values == pytest.approx(simulated.read(0))


def test_a_page_of_many_blocks_reads_whole():
    gpus = gpus_of("a", 200)
    page = read_page(render_page(gpus, 0))
    assert [len(gpu.values) for gpu in page.gpus.values()] == [len(gpus[0].read(0))] * 200


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<!DOCTYPE html>\n<pre>\n" + render_page(gpus_of("a"), 0), "an HTML page"),
        (b'{"status": "ok"}', 'the line "{"status": "ok"}"'),
        (b"OK", 'the line "OK"'),
        (b"\x7fELF\x02\x01\x01\0\0\0" * 20, "binary data"),
        (gzip.compress(b"\n" * (33 << 20)), "limit of 32 MiB"),
        (gzip.compress(render_page(gpus_of("a"), 0))[:-200], "cut off"),
        (b"\x1f\x8b" + b"x" * 50, "damaged"),
        (render_page(gpus_of("a"), 0)[:-40], "cut off"),
        (b"".join(b'DCGM_A{UUID="%d"} 1\n' % n for n in range(MAX_GPUS + 1)), "1,024 GPUs"),
        (b"".join(b'DCGM_%d{UUID="a"} 1\n' % n for n in range(MAX_LINES + 1)), "250,000 lines"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_page_is_named(data, cause):
    failure = read_page(data)
    assert failure.code == "not-metrics"
    assert cause in failure.reason


label_text = st.just("plain") | st.text(st.sampled_from('ab "\\\n{},=#é\u2028'), max_size=8)
label_sets = st.fixed_dictionaries(
    {"UUID": st.sampled_from(["GPU-a", "GPU-b"])},
    optional={"GPU_I_ID": st.sampled_from("12"), "pod": label_text, "hpc_job": label_text},
).flatmap(lambda labels: st.permutations([*labels.items()])) | st.just([("nvswitch", "0")])
numbers = st.integers(0, 2**30) | st.floats(-1e9, 1e9)


@st.composite
def pages(draw):
    """Generate mostly regular pages, so that both the fast and the slow path run."""
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
    usual = draw(st.lists(label_sets, min_size=1, max_size=4))
    names = st.sampled_from([ENERGY, GPU_UTIL, "DCGM_FI_DEV_FB_FREE", "go_goroutines"])
    forms = st.sampled_from([*["{}", "{:f}", "{:e}"] * 9, "{} 1767225600000", "NaN"])
    lines = []
    for name in draw(st.lists(names, max_size=5)):
        lines += [f"# HELP {name} Help.\n", f"# TYPE {name} gauge\n"]
        for labels in draw(st.just(usual) | st.permutations(usual) | st.lists(label_sets)):
            pairs = ",".join(f'{key}="{text.translate(escapes)}"' for key, text in labels)
            lines.append(f"{name}{{{pairs}}} {draw(forms).format(draw(numbers))}\n")
    return "".join(lines)


@settings(max_examples=500)
@given(pages())
def test_the_reader_agrees_with_prometheus_client(text):
    reference = {}
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            if name.startswith("DCGM_") and "UUID" in labels:
                gpu = reference.setdefault(labels["UUID"], {})
                if not math.isnan(value):
                    gpu[name] = max(value, gpu.get(name, value))
    assert values(text) == reference


FRAGMENTS = [
    *(b"DCGM_FI_X", b"{", b"}", b"} ", b'"', b"\\", b",", b"=", b" ", b"\n", b"\r", b"1", b"# "),
    *(
        b'UUID="a"',
        b"HELP ",
        b"HTTP/1.1 200 OK\n",
        b"Content-Length: 9\n",
        b"\xff\xfe",
        b"\x1f\x8b",
    ),
    *(b"\0", b"\x1b[0m", b"_total", b"$ ", b'DCGM_FI_X{UUID="a"} 1\n', b"\n# HELP DCGM_FI_X x\n"),
]


@settings(max_examples=2000)
@given(st.binary() | st.lists(st.sampled_from(FRAGMENTS), max_size=30).map(b"".join))
def test_no_bytes_make_a_reader_raise(data):
    assert isinstance(read_page(data), Page | Failure)
    assert isinstance(read_saved_page(data), Page | Failure)
