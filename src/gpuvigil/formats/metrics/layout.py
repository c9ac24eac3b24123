"""Reads a page that differs from an earlier one only in its numbers, without parsing its labels.

The general reader finds out where each value is: it is given the page with each row's number in
place of its value.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from io import BytesIO
from itertools import repeat
from operator import itemgetter
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.scrape import Failure, Gpu, Page
from gpuvigil.formats.metrics.fields import may_have_blanks, plain_numbers
from gpuvigil.formats.metrics.page import read_page
from gpuvigil.formats.text import UnreadableError, unpack

_LARGEST = 256 * 1024
# With fewer fields, their values decide whether the GPU counts as exported.
_LEAST_FIELDS = 5

_Pick = Callable[[Sequence[bytes]], Sequence[bytes]]


class _Shape(Struct, frozen=True):
    """Where the values are. All exporters with the same settings share one."""

    values: _Pick
    fields: tuple[tuple[dict[str, float], slice], ...]
    """For each GPU, its fields with no values yet, and their place among the values."""
    pick_comments: _Pick
    comments: Sequence[bytes]
    other_lines: tuple[int, ...]
    """Rows that are not about a GPU. They go to the general reader each time."""


class _Layout:
    """It lives for as long as someone keeps a page that was read with it."""

    __slots__ = ("__weakref__", "driver", "gpus", "shape", "vbios")

    def __init__(self) -> None:
        self.shape: _Shape | None = None
        self.gpus: Mapping[str, Gpu] = {}
        """Those of the latest page, for their labels."""
        self.driver = self.vbios = ""


_layouts = WeakValueDictionary[int, _Layout]()
_EMPTY = Page({})
_NO_INSTANCES: dict[str, dict[str, float]] = {}
_USUAL_VALUES = {it: it for it in map(float, range(4096))}


def read_repeated_page(data: bytes) -> Page | Failure:
    """Return what `read_page` does. It is faster if the caller has kept the last page."""
    try:
        data = bytes(unpack(data))
    except UnreadableError:
        return read_page(data)
    if not data.endswith(b"\n") or len(data) > _LARGEST:
        return read_page(data)
    lines = BytesIO(data).readlines()
    heads, _, tails = zip(*map(bytes.rpartition, lines, repeat(b"} ")), strict=False)
    layout = _layouts.get(key := hash(b"\n".join(heads)))
    if layout and (page := _read(layout, lines, tails)):
        return page
    if not isinstance(whole := read_page(data), Page):
        return whole
    if not layout:
        layout = _layouts[key] = _Layout()
        if page := _learnt(layout, lines, heads, tails, whole):
            return page
    return replace(whole, layout=layout)


def _read(layout: _Layout, lines: Sequence[bytes], tails: Sequence[bytes]) -> Page | None:
    if not (shape := layout.shape) or shape.pick_comments(tails) != shape.comments:
        return None
    if not (numbers := plain_numbers(shape.values(tails))) or may_have_blanks(numbers):
        return None
    # Most values are small whole numbers, and the fleet keeps each of those once.
    numbers, page = [*map(_USUAL_VALUES.get, numbers, numbers)], _EMPTY
    if shape.other_lines:
        rest = read_page(b"".join([lines[at] for at in shape.other_lines]))
        if not isinstance(rest, Page) or rest.gpus or rest.xid_only or rest.rejected:
            return None
        page = rest
    gpus = dict[str, Gpu]()
    for gpu, (fields, place) in zip(layout.gpus.values(), shape.fields):  # noqa: B905
        (values := fields.copy()).update(zip(fields, numbers[place]))  # noqa: B905
        gpus[gpu.uuid] = replace(gpu, values=values)
    layout.gpus = gpus
    return replace(page, gpus=gpus, driver=layout.driver, vbios=layout.vbios, layout=layout)


def _learnt(
    layout: _Layout,
    lines: Sequence[bytes],
    heads: Sequence[bytes],
    tails: Sequence[bytes],
    whole: Page,
) -> Page | None:
    comments = tuple(at for at, line in enumerate(lines) if line.startswith(b"#"))
    numbered = read_page(
        b"".join(
            line if line.startswith(b"#") else b"%b} %d\n" % (heads[at], at)
            for at, line in enumerate(lines)
            if line.startswith(b"#") or heads[at].endswith(b'"')
        )
    )
    if not isinstance(numbered, Page) or not numbered.gpus or len(comments) < 2:
        return None
    rows = tuple(
        tuple((field, int(at)) for field, at in it.values.items()) for it in numbered.gpus.values()
    )
    used = [at for of_gpu in rows for _, at in of_gpu]
    if min(map(len, rows)) < _LEAST_FIELDS or max(used) >= len(lines) or min(used) < 0:
        return None
    layout.gpus = {uuid: replace(it, instances=_NO_INSTANCES) for uuid, it in numbered.gpus.items()}
    layout.driver, layout.vbios = numbered.driver, numbered.vbios
    layout.shape = _shape(rows, comments, tuple(tails[at] for at in comments), len(lines))
    # A page with MIG instances, or with several rows for one value, does not come out the same.
    if (page := _read(layout, lines, tails)) == replace(whole, layout=layout):
        return page
    layout.shape, layout.gpus = None, {}
    return None


@lru_cache(maxsize=64)
def _shape(
    rows: tuple[tuple[tuple[str, int], ...], ...],
    comments: tuple[int, ...],
    texts: tuple[bytes, ...],
    lines: int,
) -> _Shape:
    used, fields = list[int](), []
    for of_gpu in rows:
        fields.append(
            (
                _with_shared_keys([field for field, _ in of_gpu]),
                slice(len(used), len(used) + len(of_gpu)),
            )
        )
        used += (at for _, at in of_gpu)
    others = tuple(sorted(set(range(lines)).difference(used, comments)))
    return _Shape(itemgetter(*used), tuple(fields), itemgetter(*comments), texts, others)


def _with_shared_keys(fields: Sequence[str]) -> dict[str, float]:
    """Copies of an object's own dictionary share its keys, and take a third of the memory."""
    row = type("Row", (), {})()
    for field in fields:
        setattr(row, field, 0.0)
    values: dict[str, float] = vars(row)
    return values
