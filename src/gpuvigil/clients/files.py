"""Reads the files that users name: text, secrets and keys."""

from pathlib import Path

from gpuvigil.core.errors import InputError
from gpuvigil.formats.text import BLANKS, MAX_BYTES, UnreadableError, decode

_SHORTEST_KEY = 16


def read_file(path: Path) -> bytes:
    """Read a file, up to one byte past the size limit, so that an endless file ends."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    try:
        return decode(read_file(path))
    except UnreadableError as error:
        raise InputError(f"cannot read {path}: {error}") from None


def read_secret(path: Path) -> str:
    if not (secret := read_text(path).strip("\r\n")):
        raise InputError(f"{path} is empty")
    return secret


def read_key(path: Path) -> bytes:
    """Read a key as text, so that a final newline or an editor's encoding does not change it."""
    key = read_secret(path).strip(BLANKS + "\n")
    if len(key) < _SHORTEST_KEY or not key.isprintable() or "\ufffd" in key:
        raise InputError(
            f"{path} must hold one line of at least {_SHORTEST_KEY} characters: "
            "make one with `openssl rand -hex 32`"
        )
    return key.encode()
