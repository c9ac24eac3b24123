"""Reads a file with the output of test tools, as people keep it. The content tells the tool."""

import json
import re
from collections.abc import Iterator, Sequence

import msgspec

from gpuvigil.core.gpu_tests.readings import Reading
from gpuvigil.core.gpu_tests.result import unfinished
from gpuvigil.core.text import clipped
from gpuvigil.formats.test_tools import dcgmi, nccl, nvbandwidth
from gpuvigil.formats.test_tools.errors import errors_in
from gpuvigil.formats.text import BLANKS, UnreadableError, looks_binary

_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# From `kubectl logs --timestamps`, a CI job and `mpirun --timestamp-output`.
_TIME = re.compile(
    r"^(\[pod/\S+\] )?(?:\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}(?:Z|[+-][\d:]{4,5})?\]? |"
    r"\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}(?=[\[<]))"
)
# From `srun --label`, pdsh and clush; `mpirun --tag-output`; and `kubectl logs --prefix`.
_LABEL = re.compile(r" *+(?:([\w.-]++):(?: |$)|(?:\[[^\]]*+\])*+<std(?:out|err)>: ?|\[\S+\] ?)")
# mpirun tags each write, and nccl-tests writes a row in three.
_TAG = re.compile(r"\[[\w@.-]{1,128},\d+\]<stdout>:")
_ROOT = r'"(DCGM (?:GPU )?Diagnostic|nvbandwidth)"\s*:'
_DOCUMENT = re.compile(rf"{_ROOT}\s*(?=\{{)")
_START = re.compile(rf"\s*(?:{nccl.START}|{nvbandwidth.START}|\{{?\s*{_ROOT}|\{{\s*(?:\"|$))")
_TABLE_OF_DCGMI = re.compile(r"\|\s*Diagnostic\s*\|\s*Result")
_MOST_DAMAGED = 100
_LONGEST_LINE = 2000


def read_saved(text: str, node: str) -> list[Reading]:
    """`node` is used where the output names none. Raises UnreadableError."""
    if not text.strip(f"{BLANKS}\n"):
        raise UnreadableError("it is empty")
    if looks_binary(text):
        raise UnreadableError("it is binary data")
    lines = [_cleaned(it) for it in text.split("\n")]
    readings = [it for name, own in _by_writer(lines, node) for it in _read(own, name)]
    if _TABLE_OF_DCGMI.search(text):
        why = "this is dcgmi's table, which lacks the causes of failures. Run `dcgmi diag` with -j"
        readings.append(unfinished(dcgmi.TOOL, node, why))
    if not readings:
        raise UnreadableError("it is not the output of `dcgmi diag -j`, nccl-tests or nvbandwidth")
    return readings


def _cleaned(line: str) -> str:
    line = _COLOUR.sub("", line).replace("\xa0", " ").replace("\ufeff", "")
    return _TIME.sub(lambda it: it[1] or "", line).rstrip(BLANKS)


def _by_writer(lines: Sequence[str], node: str) -> Iterator[tuple[str, list[str]]]:
    """Separate the lines of each task or host, which a launcher mixes."""
    labels = [_LABEL.match(it) for it in lines]
    # Text such as "NOTE: " looks like a label too, but no tool's output starts after it.
    names = {it[0].strip(): it[1] for it in labels if it and _START.match(it.string, it.end())}
    by_label: dict[str, list[str]] = {label: [] for label in (*names, "")}
    for line, label in zip(lines, labels, strict=True):
        if label and label[0].strip() in names:
            by_label[label[0].strip()].append(_TAG.sub("", line[label.end() :]))
        else:
            by_label[""].append(line)
    for name, own in by_label.items():
        if (host := names.get(name)) and not host.isdecimal():
            yield host, own
        else:
            yield f"{node} {name.rstrip(':')}" if name and len(names) > 1 else node, own


def _read(lines: Sequence[str], node: str) -> Iterator[Reading]:
    text, others, end, damaged = "\n".join(lines), [], 0, 0
    while damaged < _MOST_DAMAGED and (root := _DOCUMENT.search(text, end)):
        others.append(text[end : root.start()])
        is_dcgmi = root[1] != nvbandwidth.TOOL
        read = dcgmi.read_dcgmi if is_dcgmi else nvbandwidth.read_nvbandwidth_json
        try:
            end = root.end()
            document, end = json.JSONDecoder(strict=False).raw_decode(text, end)
            yield from list(read(document, node))
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            why = f"its JSON is damaged or cut off: {clipped(str(error))}"
            yield unfinished(dcgmi.TOOL if is_dcgmi else nvbandwidth.TOOL, node, why)
            damaged += 1
    plain = [it[:_LONGEST_LINE] for it in "\n".join((*others, text[end:])).split("\n")]
    yield from nccl.nccl_runs(plain, node)
    yield from nvbandwidth.nvbandwidth_runs(plain, node)
    yield from errors_in(plain, node)
