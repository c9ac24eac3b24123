"""Parses an agent's report, and computes its signature."""

import msgspec
from msgspec import Struct

from gpuvigil.core.model.agent_report import SCHEMA, AgentReport
from gpuvigil.formats.text import UnreadableError

PATH = "/v1/report"
SIGNATURE = "Gpuvigil-Signature"
LONGEST_WAIT = 60.0

_REPORTS = msgspec.json.Decoder(AgentReport)


class _Versioned(Struct):
    schema: int


def read_report(body: bytes | bytearray) -> AgentReport:
    """Parse a report. Raises UnreadableError."""
    try:
        if (schema := msgspec.json.decode(body, type=_Versioned).schema) != SCHEMA:
            raise UnreadableError(f"it has schema {schema}, and this release reads {SCHEMA}")
        return _REPORTS.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UnreadableError(str(error)) from None


def signature(key: bytes, body: bytes | bytearray) -> str:
    """Sign a report. It contains the request's nonce, so a signature cannot be replayed."""
    import hmac  # OpenSSL takes megabytes, so import it only if there is a key.

    return f"sha256={hmac.digest(key, body, 'sha256').hex()}"
