"""The settings that change which XIDs are fatal."""

import logging
import os
import re
from collections.abc import Iterable

from msgspec import Struct

from gpuvigil.core.errors import InputError
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.formats.logs.xids import catalogue

log = logging.getLogger(__name__)

DRA_VARIABLE = "ADDITIONAL_XIDS_TO_IGNORE"
_CODE = re.compile(r"[0-9]{1,9}")


class XidConfig(Struct, frozen=True):
    """Each text is a list of codes, as the user typed it."""

    fatal_xids: tuple[str, ...] = ()
    harmless_xids: tuple[str, ...] = ()
    strict_xids: bool = False


def xid_policy(config: XidConfig) -> XidPolicy:
    """Join NVIDIA's catalogue with the settings. Raises InputError."""
    fatal = _codes(config.fatal_xids, "--fatal-xids")
    harmless = _codes(config.harmless_xids, "--harmless-xids")
    if both := fatal & harmless:
        raise InputError(f"XID {min(both)} is in both --fatal-xids and --harmless-xids")
    # NVIDIA's DRA driver ignores what is not a number, so the same value must work here.
    items = _items([os.environ.get(DRA_VARIABLE, "")])
    for item in items:
        if not _CODE.fullmatch(item):
            log.warning("%s: %r is not an XID, and is ignored", DRA_VARIABLE, item)
    ignored = {int(item) for item in items if _CODE.fullmatch(item)}
    return XidPolicy(catalogue(), fatal, harmless | ignored, config.strict_xids)


def _items(texts: Iterable[str]) -> list[str]:
    return " ".join(texts).replace(",", " ").split()


def _codes(texts: Iterable[str], option: str) -> frozenset[int]:
    if wrong := [item for item in _items(texts) if not _CODE.fullmatch(item)]:
        raise InputError(f"{option}: {wrong[0]!r} is not an XID; write them as in 63,94")
    return frozenset(map(int, _items(texts)))
