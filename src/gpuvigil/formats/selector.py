"""Parses a label selector as kubectl takes it: `pool=a,tier!=b,zone in (x,y),gpu,!spot`."""

import re

from gpuvigil.core.errors import InputError
from gpuvigil.core.model.labels import Requirement

_WORD = r"[\w./:-]"
_TERM = re.compile(
    rf"\s*+(?:!\s*+(?P<absent>{_WORD}++)|(?P<key>{_WORD}++)"
    rf"(?:\s*+(?P<operator>==?|!=)\s*+(?P<value>{_WORD}*+)"
    rf"|\s++(?P<set>in|notin)\s*+\((?P<values>(?:{_WORD}|[\s,])++)\))?)\s*+(?:,|\Z)"
)


def parse_selector(text: str) -> tuple[Requirement, ...]:
    """Parse a selector. Raises InputError."""
    requirements: list[Requirement] = []
    position = 0
    while not requirements or position < len(text):
        if not (term := _TERM.match(text, position)):
            raise InputError(
                f"{text!r} is not a label selector: write it as in pool=a,zone in (x,y),!spot"
            )
        if term["set"]:
            values = tuple(it.strip() for it in term["values"].split(","))
        else:
            values = (term["value"],) if term["operator"] else ()
        is_negated = bool(term["absent"]) or term["operator"] == "!=" or term["set"] == "notin"
        requirements.append(Requirement(term["absent"] or term["key"], values, is_negated))
        position = term.end()
    return tuple(requirements)
