"""The saved output of test tools, from its text to its results."""

import json
import re
from itertools import chain, zip_longest

import pytest

from gpuvigil.core.gpu_tests.readings import judged
from gpuvigil.core.gpu_tests.result import verdict_of
from gpuvigil.formats.test_tools.saved import read_saved
from gpuvigil.formats.text import UnreadableError, decode
from tests.support.tool_output import dcgmi, gpu_result, matrix, nccl, nvbandwidth, warning

V3 = "DCGM GPU Diagnostic"


def results(*texts):
    return judged(it for at, text in enumerate(texts) for it in read_saved(text, f"file{at}"))


def amiss(*texts):
    return [(it.outcome, it.node, it.gpu) for it in results(*texts) if it.outcome != "passed"]


def verdict(*texts):
    return verdict_of(results(*texts))


@pytest.mark.parametrize(
    ("name", "expected", "words"),
    [
        ("dcgmi-diag-3-fail.json", "passed", "no hardware failure is shown: DCGM says Fail"),
        ("dcgmi-diag-3-level1-pass.json", "passed", "puts no load on the GPU"),
        ("dcgmi-diag-4-pass.json", "passed", "puts no load on the GPU"),
        (
            "dcgmi-diag-4.2.3-level1-fail.json",
            "unknown",
            "no hardware failure is shown: Persistence",
        ),
        ("dcgmi-diag-4.5.2-level2-skipped.json", "unknown", "-p memory.is_allowed=true"),
        ("nccl-allreduce-a100-good.txt", "passed", "231.7 GB/s at 1 GiB"),
        ("nccl-allreduce-a100-old-unchecked.txt", "passed", "235.3 GB/s at 8 GiB"),
        ("nccl-allreduce-a100-old-unchecked.txt", "passed", "values were not checked"),
        ("nvbandwidth-0.4-h100-good.txt", "passed", "370.3 to 373 GB/s on 8 GPUs"),
        ("nvbandwidth-0.6-waived.txt", "passed", "waived 17 tests"),
    ],
)
def test_the_real_samples(samples, name, expected, words):
    found = results(decode((samples / "hardware" / name).read_bytes()))
    assert verdict_of(found) == expected
    assert words in "\n".join(it.evidence for it in found)


@pytest.mark.parametrize(
    ("status", "said", "outcome"),
    [
        ("Fail", warning(58, 2, 10), "failed"),
        ("Fail", warning(85, 6, 10), "failed"),
        ("Fail", warning(112, 5, 6), "failed"),
        ("Fail", warning(14, 4, 11), "failed"),
        ("Fail", warning(51, 1, 6, "cuMemAlloc: uncorrectable ECC error encountered"), "failed"),
        ("Fail", warning(30, 4, 13), "slow"),
        ("Fail", warning(46, 5, 13), "slow"),
        ("Fail", warning(29, 5, 8), "skipped"),
        ("Fail", warning(25, 6, 8), "skipped"),
        ("Fail", warning(44, 4, 16, "MCUTIL > 10%"), "skipped"),
        ("Pass", warning(56, 4, 8), "skipped"),
        ("Warn", warning(72, 5, 14), "skipped"),
    ],
)
def test_dcgm_4_tells_hardware_from_a_setting(status, said, outcome):
    text = dcgmi(memory=[gpu_result(0), gpu_result(3, status, said)])
    assert amiss(text) == [(outcome, "file0", "3")]


@pytest.mark.parametrize(
    ("test", "result", "expected"),
    [
        ("PCIe", {"gpu_ids": "2", "warnings": "Bandwidth of GPU 2 is 3.1"}, [("slow", "2")]),
        ("Memory", {"gpu_ids": "0,1", "warnings": "mismatch"}, [("failed", "0"), ("failed", "1")]),
        ("Memory", {"gpu_ids": "0", "warnings": "Couldn't allocate 75%"}, [("skipped", "0")]),
        ("Inforom", {}, [("failed", None)]),
        ("Inforom", {"gpu_id": 0, "warnings": [{"warnings": "corrupt"}]}, [("failed", "0")]),
        ("Memory", {"gpu_id": "5", "warnings": [warning(52, 2, 10)]}, [("failed", "5")]),
    ],
)
def test_dcgm_3(test, result, expected):
    text = dcgmi(V3, **{test: [result | {"status": "Fail"}]})
    assert [(outcome, gpu) for outcome, _, gpu in amiss(text)] == expected


def test_dcgm_passes_that_prove_nothing_and_failures_that_hide():
    unbridged = [gpu_result(it, "Fail", warning(14, 4, 11)) for it in range(2)]
    assert {it.outcome for it in results(dcgmi(pcie=unbridged))} == {"skipped"}
    gated = dcgmi(
        software=[gpu_result(0), gpu_result(1)], memory=[gpu_result(0), gpu_result(1, "Skip")]
    )
    assert verdict(gated) == "unknown"
    assert amiss(dcgmi(pcie=unbridged[:1])) == [("failed", "file0", "0")]
    assert (
        verdict(dcgmi(pcie=[gpu_result(0), gpu_result(1, "Fail", warning(51, 1, 6))])) == "unknown"
    )
    summary = {"status": "Fail", "warnings": [warning(15, 2, 12)]}
    assert amiss(dcgmi(summary=summary, pcie=[gpu_result(0)])) == [("failed", "file0", None)]
    assert verdict(json.dumps({V3: {"runtime_error": "no nvvs"}})) == "unknown"
    runs = [json.loads(dcgmi(memory=[gpu_result(0, it)])) for it in ("Pass", "Fail", "Pass")]
    assert verdict(json.dumps({"iterations": runs})) == "failed"


@pytest.mark.parametrize("wrong", ["8", "4.1943e+06"])
def test_one_wrong_row_fails_a_run_also_without_its_footer(wrong):
    text = nccl("a", wrong=wrong)
    for each in (text, text.partition("# Out")[0]):
        assert [it.evidence for it in results(each)] == ["it got wrong values at 64 MiB"]


def test_the_old_error_column_is_only_rounding():
    text = re.sub(r"(?<=\.\d\d)  0\b", "  5e-07", nccl("a")).replace("#wrong", "error")
    assert (text.count("5e-07"), amiss(text)) == (14, [])


def test_a_slow_node_is_named_among_its_like_only():
    others = nccl("e", speed=230, model="A100"), nccl("f", speed=200, ratio=0.875)
    texts = nccl("a"), nccl("b", top=33), nccl("c", speed=250, more="  1.0  2.0"), nccl("d", top=25)
    assert amiss(*texts, *others) == [("slow", "c", None)]
    assert amiss("".join((*texts, *others))) == [("slow", "c", None)]
    for speed in (0.2, 0.9, 1.79):
        assert amiss(nccl("a"), nccl("b"), nccl("c", speed=speed)) == [("slow", "c", None)]
    named = (f"# Collective test starting: {it}_perf\n" for it in ("all_gather", "alltoall"))
    assert amiss(next(named) + nccl("a"), next(named) + nccl("b", speed=80)) == []
    pairs = nccl("a", "b"), nccl("c", "d"), nccl("b", "e", speed=100)
    assert amiss(*pairs) == [("slow", "e", None)]


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("rows", "slow"),
    [
        (matrix(lambda a, b: 90 if 5 in (a, b) else 370), ["5"]),
        (matrix(lambda a, b: 90 if {a, b} & {1, 6} else 370), ["1", "6"]),
        (matrix(lambda a, b: 90 if a == 2 else 370), ["2"]),
        (matrix(lambda a, b: 90 if {a, b} == {2, 3} else 370), [None]),
        ([["55.10", "54.90", "13.20", "48.00"]], ["2"]),
        # Bridged pairs, a cube mesh, and an old version with no peer access.
        (matrix(lambda a, b: 240 if a // 2 == b // 2 else 20, 4), []),
        (matrix(lambda a, b: {1: 48, 2: 48, 3: 24, 4: 24}.get(a ^ b, 0)), []),
        (matrix(lambda a, b: {1: 48, 2: 48, 3: 24, 4: 24}.get(a ^ b, 0), 7), []),
        (matrix(lambda a, b: 185 if 5 in (a, b) else 370), ["5"]),
    ],
)
def test_the_slow_gpu_or_link_of_a_matrix(rows, slow, as_json):
    assert sorted(gpu for _, _, gpu in amiss(nvbandwidth(rows, as_json))) == slow


def test_like_nodes_show_a_slow_node_and_excuse_their_wiring():
    wired, half = [["50.00", "50.00", "25.00"]], [["24.00", "24.00", "12.00"]]
    texts = [
        nvbandwidth(rows, True, host)
        for host, rows in zip("abc", (wired, wired, half), strict=True)
    ]
    assert {node for _, node, _ in amiss(*texts)} == {"c"}


def test_a_gpu_without_the_peer_access_of_its_like():
    whole, cut = matrix(lambda *_: 370), matrix(lambda a, b: 0 if 3 in (a, b) else 370)
    assert amiss(*map(nvbandwidth, (whole, whole, cut))) == [("slow", "file2", "3")]


BAD = {
    "nccl": nccl("localhost", wrong="8"),
    "dcgmi": dcgmi(memory=[gpu_result(0), gpu_result(1, "Fail", warning(58, 2, 10))]),
    "nvbandwidth": nvbandwidth(matrix(lambda a, b: 9 if 1 in (a, b) else 370)),
    "nvbandwidth -j": nvbandwidth(matrix(lambda a, b: 9 if 1 in (a, b) else 370), True),
}


@pytest.mark.parametrize("text", [*BAD.values(), nccl("a")], ids=[*BAD, "good"])
@pytest.mark.parametrize(
    "prefix",
    [
        " 0: ",
        "[1,0]<stdout>:",
        "[prterun-a-77@1,0]<stdout>: ",
        "Thu Dec 31 06:00:00 2026[1,0]<stdout>:",
        "[0] ",
        "2026-12-31T06:00:00.123456789Z ",
        "[pod/test-x/main] 2026-12-31T06:00:00.1Z ",
        "\x1b[32m",
    ],
)
def test_a_file_as_people_keep_it_reads_like_a_clean_one(text, prefix):
    kept = "".join(f"{prefix}{it}\r\n" for it in text.splitlines())
    assert results(f"me@login:~$ srun ./test\r\n{kept}me@login:~$ ") == results(text)


def test_nccls_log_in_the_middle_of_a_row():
    log = "a:12:34 [0] NCCL INFO Launch mode Parallel\n"
    text = nccl("a").replace("268435456  float  sum  -1", f"268435456  float  sum  -1{log}{log}")
    assert results(text) == results(nccl("a"))
    tagged = re.sub("(?m)^|(?= 1234.5)", "[1,0]<stdout>:", nccl("a"))
    assert results(tagged) == results(text)
    assert amiss(text, nccl("b", speed=100)) == [("slow", "b", None)]


@pytest.mark.parametrize("tool", ["dcgmi", "nvbandwidth", "nccl"])
def test_the_mixed_lines_of_several_hosts(tool):
    good = {"dcgmi": dcgmi(memory=[gpu_result(0)]), "nccl": nccl("localhost")}.get(
        tool, nvbandwidth(matrix(lambda *_: 370))
    )
    hosts = (
        [f"{host}: {it}\n" for it in text.splitlines()]
        for host, text in (("a", good), ("b", BAD[tool]))
    )
    mixed = "".join(chain(*zip_longest(*hosts, fillvalue="")))
    assert [(it.node, it.outcome == "passed") for it in results(mixed)].count(("a", True)) == 1
    assert [node for _, node, _ in amiss(mixed)] == ["b"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("srun: error: Unable to allocate resources: Invalid generic resource", "unknown"),
        ("mpirun was unable to launch the specified application", "unknown"),
        ("b: Test NCCL failure common.cu:9 'invalid usage'", "unknown"),
        ("b: Test CUDA failure common.cu:9 'out of memory'", "unknown"),
        ("b: Test CUDA failure common.cu:9 'uncorrectable ECC error encountered'", "failed"),
        ("[CUDA_ERROR_SYSTEM_NOT_READY] system not yet initialized in expression cuInit", "failed"),
        (" Invalid value when checking the pattern at 0x7f00", "failed"),
        ("| Diagnostic    | Result   |", "unknown"),
    ],
)
def test_an_error_is_a_failure_only_if_it_names_the_hardware(line, expected):
    assert verdict(line) == verdict(nccl("a"), line) == verdict(nccl("a") + line) == expected


@pytest.mark.parametrize(
    "text",
    [
        nccl("a"),
        dcgmi(memory=[gpu_result(0)]),
        *(nvbandwidth(matrix(lambda *_: 9), it) for it in (0, 1)),
    ],
    ids=range(4),
)
def test_a_run_that_is_cut_off_never_passes(text):
    assert verdict(text) == "passed"
    assert verdict(text + text[: len(text) * 4 // 5]) == "unknown"


@pytest.mark.parametrize(("text", "why"), [("\n", "empty"), ("\0\1", "binary"), ("{}", "not the")])
def test_other_files_are_refused(text, why):
    with pytest.raises(UnreadableError, match=why):
        read_saved(text, "a")
