"""Formats counts, lists, durations and PCI addresses for messages."""

import re
from collections.abc import Collection
from functools import lru_cache
from itertools import islice


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Collection[str], most: int = 4) -> str:
    shown = ", ".join(islice(items, most))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def span(seconds: float) -> str:
    """Format a duration in the units that the options take, such as 30s or 5m."""
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 10:
        return f"{seconds:.2g}s"
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.0f}s"


def clipped(text: str, most: int = 80) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


@lru_cache(maxsize=256)
def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts gpu-2 before gpu-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name), name


def slot_of(address: str) -> str:
    """Format a PCI address as the driver logs it: four or more domain digits, and no function."""
    domain, colon, rest = address.partition(".")[0].lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}" if ":" in rest else domain + colon + rest
