"""Removes credentials from text that leaves the site, such as logs for a vendor."""

import re
from collections.abc import Iterable

_REMOVED = "[removed]"
_KEY = r"(?:api|access|secret|private|license)[_-]?key"
_NAME = rf"(?:passw(?:or)?d|passphrase|secret|token|credentials?|{_KEY})"
_IS = r"[\\\"']{0,2}[ \t]{0,64}[:=][ \t]{0,64}+"
_PATTERNS = [
    re.compile(it, re.IGNORECASE | re.DOTALL)
    for it in (
        r"(-----BEGIN [A-Z ]{0,32}PRIVATE KEY-----).*?(?=-----END|\Z)",
        rf"(\b(?:(?:proxy-)?authorization|(?:set-)?cookie){_IS})[^\r\n]+",
        r"(\bbearer )[\w.~+/=-]{8,}",
        r"(://)(?:[^/\s\"']{1,512}|[\w.-]{1,128}:(?!\d+/)[^\s\"']{1,512})(?=@)",
        rf"({_NAME}{_IS}\\?\")(?:[^\"\r\n]|(?<=\\)\"(?![,}}]))+",
        rf"({_NAME}{_IS}')[^'\r\n]+",
        rf"({_NAME}{_IS}|--[\w-]{{0,32}}{_NAME} +)[^\s\"'\\][^\s\"']*",
        # A variable in a pod's spec.
        rf"({_NAME}\"?,?\s{{0,64}}\"?value{_IS}\"?)[^\"\r\n]+",
        r"()\b(?:eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*|nvapi-[\w-]{16,}|hf_\w{20,}|AKIA[A-Z0-9]{16})",
    )
]


def without_credentials(text: str, known: Iterable[str] = ()) -> str:
    """Remove the known secrets, and whatever has the usual form of one."""
    for secret in sorted(filter(None, known), key=len, reverse=True):
        text = text.replace(secret, _REMOVED)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{_REMOVED}", text)
    return text
