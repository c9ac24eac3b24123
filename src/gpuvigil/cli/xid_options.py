"""The options that change which XIDs are fatal."""

import logging
import os
import re
from collections.abc import Iterable

import click

from gpuvigil.cli.options import Options, several
from gpuvigil.core.errors import InputError
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.formats.logs.xids import catalogue

log = logging.getLogger(__name__)

_DRA_VARIABLE = "ADDITIONAL_XIDS_TO_IGNORE"
_CODE = re.compile(r"[0-9]{1,9}")

xid_options = several(
    click.option("--fatal-xids", multiple=True, metavar="CODES", help="These are fatal."),
    click.option(
        "--harmless-xids",
        "--additional-xids-to-ignore",
        "harmless_xids",
        multiple=True,
        metavar="CODES",
        help=f"These are not, as are those in {_DRA_VARIABLE}.",
    ),
    click.option(
        "--strict-xids",
        is_flag=True,
        help="As NVIDIA's DRA driver: all but 13, 31, 43, 45, 68 and 109 are fatal.",
    ),
)


def xid_policy_from(options: Options) -> XidPolicy:
    fatal, harmless = (
        _codes(options[f"{it}_xids"], f"--{it}-xids") for it in ("fatal", "harmless")
    )
    if both := fatal & harmless:
        raise InputError(f"XID {min(both)} is in both --fatal-xids and --harmless-xids")
    # The DRA driver passes over what is no number, so the same value must work here.
    items = _items([os.environ.get(_DRA_VARIABLE, "")])
    for item in items:
        if not _CODE.fullmatch(item):
            log.warning("%s: %r is no XID, and is passed over", _DRA_VARIABLE, item)
    ignored = {int(item) for item in items if _CODE.fullmatch(item)}
    return XidPolicy(catalogue(), fatal, harmless | ignored, options["strict_xids"])


def _items(texts: Iterable[str]) -> list[str]:
    return " ".join(texts).replace(",", " ").split()


def _codes(texts: Iterable[str], option: str) -> frozenset[int]:
    if wrong := [item for item in _items(texts) if not _CODE.fullmatch(item)]:
        raise InputError(f"{option}: {wrong[0]!r} is no XID; write them as in 63,94")
    return frozenset(map(int, _items(texts)))
