"""Reads the compressed JSON documents that are stored beside the ledger."""

from typing import TypeVar

import msgspec
from msgspec import Struct

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Store
from gpuvigil.formats.text import UnreadableError, unpack

_Document = TypeVar("_Document")


class _Versioned(Struct):
    version: int


async def load_document(
    store: Store, name: str, kind: type[_Document], version: int
) -> _Document | None:
    """Return None if there is no such document. Raises PlatformError."""
    data = await store.read_document(name)
    return None if data is None else read_document(data, name, kind, version)


def read_document(data: bytes, name: str, kind: type[_Document], version: int) -> _Document:
    """Raises PlatformError."""
    try:
        text = unpack(data)
        if (found := msgspec.json.decode(text, type=_Versioned).version) != version:
            raise UnreadableError(f"it has version {found}, and this release reads {version}")
        return msgspec.json.decode(text, type=kind)
    except (UnreadableError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise PlatformError(f"cannot read {name}: {error}") from None
