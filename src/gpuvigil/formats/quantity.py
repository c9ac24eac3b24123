"""Parses Kubernetes quantities such as 512Mi, 1G, 1e9 and 8."""

import re

_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d{1,9})?(?:e\d{1,2})?) ?(?:([kKMGT])(i)?B?|(m))?", re.ASCII)


def parse_quantity(text: str) -> float | None:
    if not (match := _QUANTITY.fullmatch(text.strip())):
        return None
    number, prefix, binary, milli = match.groups()
    power = -1 if milli else "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return float(float(number) * (1024 if binary else 1000) ** power)
