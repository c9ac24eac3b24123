"""Builds the policy in force from the policy file and from the options that override it."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, field

from gpuvigil.clients.files import read_text
from gpuvigil.clients.reloading_file import ReloadingFile
from gpuvigil.core.errors import InputError
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.policy import DEFAULT_QUARANTINE, Limit, Policy, RemediationPolicy
from gpuvigil.formats.logs.xids import catalogue
from gpuvigil.formats.text import UnreadableError

if TYPE_CHECKING:
    from gpuvigil.formats.policy_file import PolicyFile

log = logging.getLogger(__name__)

DRA_VARIABLE = "ADDITIONAL_XIDS_TO_IGNORE"
_CODE = re.compile(r"[0-9]{1,9}")

PolicySource = ReloadingFile[Policy]


class PolicyConfig(Struct, frozen=True):
    """Each text is a list of XIDs, as the user typed it."""

    file: Path | None = field(name="policy", default=None)
    fatal_xids: tuple[str, ...] = ()
    harmless_xids: tuple[str, ...] = ()
    strict_xids: bool = False
    max_quarantine_percent: float | None = None


def open_policy(config: PolicyConfig) -> PolicySource:
    """Return a policy that is reloaded when its file changes. Raises InputError."""

    def load() -> tuple[Policy, Sequence[Path]]:
        return load_policy(config), [config.file] if config.file else []

    return ReloadingFile(load)


def load_policy(config: PolicyConfig) -> Policy:
    """Raises InputError."""
    return policy_of(config, read_policy_file(config.file) if config.file else None)


def policy_of(config: PolicyConfig, file: "PolicyFile | None") -> Policy:
    """Apply the options to the file. Raises InputError."""
    fatal = _codes(config.fatal_xids, "--fatal-xids")
    harmless = _codes(config.harmless_xids, "--harmless-xids")
    if both := fatal & harmless:
        raise InputError(f"XID {min(both)} is in both --fatal-xids and --harmless-xids")
    harmless |= _ignored_by_the_dra_driver() - fatal
    percent = config.max_quarantine_percent
    limit, pools = Limit(percent, is_percent=True) if percent else None, []
    remediation = RemediationPolicy()
    if file:
        # An agent without a policy file saves the memory of its parser.
        from gpuvigil.formats.policy_file import limit_of

        fatal, harmless = (
            fatal | (set(file.xids.fatal) - harmless),
            harmless | (set(file.xids.harmless) - fatal),
        )
        limit, pools = limit or limit_of(file.budgets.quarantine), [it.pool for it in file.pools]
        remediation = file.remediation.policy(limit_of(file.budgets.remediate))
    xids = XidPolicy(catalogue(), fatal, harmless, config.strict_xids)
    checks = {name: Severity(str(it.severity)) for name, it in file.checks.items()} if file else {}
    return Policy(xids, limit or DEFAULT_QUARANTINE, tuple(pools), checks, remediation)


def read_policy_file(path: Path) -> "PolicyFile":
    """Raises InputError."""
    from gpuvigil.formats.policy_file import read_policy

    try:
        return read_policy(read_text(path))
    except UnreadableError as error:
        raise InputError(f"{path}: {error}") from None


def _ignored_by_the_dra_driver() -> set[int]:
    # NVIDIA's DRA driver ignores what is not a number, so the same value must work here.
    items = _items([os.environ.get(DRA_VARIABLE, "")])
    for item in items:
        if not _CODE.fullmatch(item):
            log.warning("%s: %r is not an XID, and is ignored", DRA_VARIABLE, item)
    return {int(item) for item in items if _CODE.fullmatch(item)}


def _items(texts: Iterable[str]) -> list[str]:
    return " ".join(texts).replace(",", " ").split()


def _codes(texts: Iterable[str], option: str) -> frozenset[int]:
    if wrong := [item for item in _items(texts) if not _CODE.fullmatch(item)]:
        raise InputError(f"{option}: {wrong[0]!r} is not an XID; write them as in 63,94")
    return frozenset(map(int, _items(texts)))
