"""Finds the reason why Prometheus would reject a whole page, by the rules of its text parser.

Where Prometheus versions differ, as on quoted names, the page counts as accepted.
"""

import math
import re
from collections import Counter

from gpuvigil.core.text import clipped
from gpuvigil.formats.text import BLANKS

_QUOTED = r'"(?:[^"\\]++|\\.)*+"'
_NAME = rf"(?:[a-zA-Z_:][a-zA-Z0-9_:]*+|{_QUOTED})"
_LABEL = re.compile(rf"[ \t]*+([a-zA-Z_]\w*+|{_QUOTED})[ \t]*+=[ \t]*+({_QUOTED})", re.ASCII)
_ROW = re.compile(
    rf"[ \t]*+(?P<name>{_NAME}|(?=\{{))[ \t]*+"
    rf"(?:\{{(?P<labels>(?:(?:{_LABEL.pattern}|{_QUOTED})[ \t]*+,?)*+)[ \t]*+\}})?"
    r"[ \t]*+(?P<value>[^{ \t\n]++)(?P<rest>[^\n]*+)",
    re.ASCII,
)
_NUMBER = re.compile(
    r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|(?P<word>[-+]?inf(?:inity)?|nan)",
    re.ASCII | re.IGNORECASE,
)
_TIMESTAMP = re.compile(r"[ \t]*+(\d{0,19})[ \t]*+", re.ASCII)
_OPENMETRICS_REST = re.compile(r"(?:[ \t]++-?[\d.e+]++)?(?:[ \t]++# \{.*)?[ \t]*+")
_DECLARATION = re.compile(rf"[ \t]*+#[ \t]++(HELP|TYPE)[ \t]++({_NAME})?(.?)(.*)")
_TYPES = ("counter", "gauge", "histogram", "summary", "untyped")
_OPENMETRICS_TYPES = (*_TYPES, "unknown", "info", "stateset", "gaugehistogram")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_SAVED_LINE = re.compile(r"# TYPE \w|[a-zA-Z_:][\w:]*+\{")


def rejection(text: str, is_openmetrics: bool = False) -> str | None:
    """`text` is whole lines. Bytes that are not UTF-8 must have been decoded as surrogates."""
    lines = text.split("\n")
    return next(filter(None, (_fault_in(line, is_openmetrics) for line in lines)), None)


def rejection_of_saved(text: str) -> str | None:
    """Check a saved page. Ignore what a terminal or an editor may have changed."""
    lines = (line.strip(BLANKS).replace("\xa0", " ") for line in text.split("\n"))
    kept = "\n".join(" ".join(it.split()) for it in lines if _SAVED_LINE.match(it))
    return rejection(kept, is_openmetrics="# EOF" in text)


def _fault_in(line: str, is_openmetrics: bool) -> str | None:
    if found := _DECLARATION.match(line):
        return _fault_in_declaration(found, is_openmetrics)
    if line.lstrip(" \t")[:1] in ("", "#"):
        return None
    row = _ROW.fullmatch(line)
    name = clipped(re.split(r"[{\s]", line.strip(), maxsplit=1)[0])
    if not row and line.rstrip().endswith('"}'):
        return f"a row of {name} has no value"
    if not row:
        is_row = "{" in line and name
        return f"a row of {name} has broken labels" if is_row else f"{_shown(line)} is not a row"
    labels = _LABEL.findall(row["labels"] or "")
    if _NOT_UTF8.search(line):
        return f"a label of {name} is not UTF-8"
    if twice := _repeated(labels, has_name=bool(row["name"])):
        return f"a row of {name} has the label {twice} twice"
    if not _is_number(row["value"]):
        return f"the value of {name} is not a number: {_shown(row['value'] + row['rest'])}"
    stamp = _TIMESTAMP.fullmatch(row["rest"])
    if stamp and int(stamp[1] or 0) < 2**63:
        return None
    if is_openmetrics and _OPENMETRICS_REST.fullmatch(row["rest"]):
        return None
    return f"a row of {name} has text after its value that is not a timestamp"


def _fault_in_declaration(found: re.Match[str], is_openmetrics: bool) -> str | None:
    keyword, name, _, text = found.groups()
    if not name:
        return f"a {keyword} line names no metric"
    if keyword == "TYPE" and text not in (_OPENMETRICS_TYPES if is_openmetrics else _TYPES):
        return f"the TYPE line of {clipped(name)} has the unknown type {_shown(text)}"
    if keyword == "HELP" and _NOT_UTF8.search(text):
        return f"the HELP line of {clipped(name)} is not UTF-8"
    return None


def _repeated(labels: list[tuple[str, str]], has_name: bool) -> str | None:
    names = [name for name, _ in labels] + ["__name__"] * has_name
    if len(set(names)) == len(names):
        return None
    # Prometheus removes every label of a name if one is empty, and renames its own two.
    removed = {"job", "instance", *(name for name, value in labels if value == '""')}
    return next((it for it, n in Counter(names).items() if n > 1 and it not in removed), None)


def _is_number(text: str) -> bool:
    number = _NUMBER.fullmatch(text)
    return bool(number and (number["word"] or math.isfinite(float(text))))


def _shown(text: str) -> str:
    return f'"{clipped(_NOT_UTF8.sub("?", text), 60)}"'
