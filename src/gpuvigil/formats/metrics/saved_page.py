"""Reads a metrics page that a person saved, with prompts and other terminal output around it."""

import re

from msgspec.structs import replace

from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.scrape import Failure, Page
from gpuvigil.core.text import clipped
from gpuvigil.formats.metrics import rows
from gpuvigil.formats.metrics.fields import field_of
from gpuvigil.formats.metrics.page import parse
from gpuvigil.formats.metrics.rejection import rejection_of_saved
from gpuvigil.formats.text import BLANKS, UnreadableError, decode

# What `curl -i` and `curl -v` print above the page. They print one block for each redirect.
_HEADERS = re.compile(
    r"^[ \t<]*+HTTP/[\d.]++ (\d{3})\b.*+\n?((?:[ \t<]*+[\w-]++:.*+\n?)*+)", re.MULTILINE
)
_HEADROOM = 16_384
_TERMINAL_LINE = re.compile(
    r"""^[ \t]*+(?:
        [$%\u276f\u279c](?:\s|$)                                    # a bare prompt
      | (?:\(\S+\)\ )?\[?(?:\S+@|[~/]|(?:ba)?sh-).{0,200}?[$%#](?:\s|$)  # one with a host or folder
      | (?:PS\ )?[A-Z]:\\.{0,200}?>                                 # Windows
      | (?:curl|wget|kubectl)\s | ```
      | [*>{}](?:\s(?!DCGM_|\#)|$) | <\s*+$                         # curl -v
      | %\ Total | Dload\ | [\d\ \rkMG.]++(?:--:--|:\d\d:)            # curl's progress meter
    ).*+""",
    re.MULTILINE | re.VERBOSE,
)
_GREP_COLOUR = re.compile(r"\x1b\[[0-9;]{0,16}m\x1b\[K")
# A page without a final newline has the next prompt right after its last value.
_GLUED_PROMPT = re.compile(r'("\} [\d.]++(?:e[-+]\d++)?)[^\d\s].{0,300}\s*+\Z')
_DECLARATION = re.compile(r"#\s*+(?:HELP|TYPE)\s++(\S++)")


def read_saved_page(data: bytes) -> Page | Failure:
    """Read a saved page. Never raises."""
    try:
        text = _GREP_COLOUR.sub("", decode(data))
        text = text[:-1024] + _GLUED_PROMPT.sub(r"\1\n", text[-1024:])
        if blocks := list(_HEADERS.finditer(text, 0, _HEADROOM)):
            status, headers = blocks[-1].groups()
            text = text[blocks[-1].end() :]
            if status != "200":
                return Failure.of_status(int(status))
            _check_length(headers, text)
        # Prompts matter only around an empty page. Beside rows, the parser skips them.
        page = parse(_TERMINAL_LINE.sub("", text) if len(text) < _HEADROOM else text)
        _check_ending(text, page)
    except UnreadableError as error:
        return Failure(
            Code.NOT_METRICS,
            f"the input is not a complete metrics page: {error}",
            "If it is a list of targets, put @ before its name. If it is a page, save it again: "
            "`curl -sS http://HOST:9400/metrics > page.prom`",
        )
    return replace(page, rejected=rejection_of_saved(text))


def _check_length(headers: str, body: str) -> None:
    promised = re.search(r"content-length: *(\d{1,12})", headers, re.IGNORECASE)
    # Editors trim blanks, so a few bytes short is still whole. A lost row is longer than this.
    slack = 16
    was_filtered = "# HELP" not in body
    if promised and not was_filtered and (size := len(body.encode())) + slack < int(promised[1]):
        raise UnreadableError(f"it is cut off after about {size:,} of {int(promised[1]):,} bytes")


def _check_ending(text: str, page: Page) -> None:
    """Detect a page that was cut off at a point where the last line is still valid."""
    if not page.gpus:
        return
    body = text.rstrip(BLANKS + "\n")
    last = body[body.rfind("\n") + 1 :].strip(BLANKS)
    unfinished = "\n" not in text[len(body) :]
    if declared := _DECLARATION.match(last):
        # The exporter declares only families that have rows.
        name = declared[1]
        cut = "dcgm_".startswith(name[:5].lower()) and f"{name}{{" not in text
    elif last.startswith("#"):
        cut = unfinished and ("# HELP".startswith(last) or "# TYPE".startswith(last))
    else:
        cut = unfinished and _only_last_field_is_short(page, field_of(rows.name_of(last)))
    if cut:
        raise UnreadableError(f'it is cut off after the line "{clipped(last, 60)}"')


def _only_last_field_is_short(page: Page, field: str | None) -> bool:
    """Return whether only this field is missing from the last GPUs of the page."""
    gpus = list(page.gpus.values())
    has_field = [field in gpu.values for gpu in gpus]
    others = {frozenset(gpu.values.keys() - {field}) for gpu in gpus}
    stops_early = has_field[0] and not has_field[-1] and has_field == sorted(has_field)[::-1]
    return stops_early and len(others) == 1 and "XID" not in (field or "")
