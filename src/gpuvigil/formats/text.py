"""Decodes bytes to text, with gzip and a size limit, and makes text safe for a terminal."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

MAX_BYTES = 32 * 1024 * 1024
_CHUNK = 1 << 18

_UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200b-\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]"
)
_NEVER_IN_TEXT = re.compile("[\\x00\\x01]")
BLANKS = " \t\r\x0b\x0c\x1a\xa0\u200b\u3000\ufeff"


class UnreadableError(ValueError):
    """The input cannot be read. The message says why."""


def unpack(data: bytes | bytearray) -> bytes | bytearray:
    """Decompress gzip data, and enforce the size limit."""
    if data.startswith(b"\x1f\x8b") and len(data) <= MAX_BYTES:
        data = _gunzip(data)
    if len(data) > MAX_BYTES:
        raise UnreadableError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    return data


def decode(data: bytes | bytearray) -> str:
    data = unpack(data)
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text if "\n" in text else text.replace("\r", "\n")


def utf8_chunks(stream: BinaryIO) -> Iterator[bytes]:
    """Like `decode`, for a stream of any size. UTF-8 is passed on unchanged, which is faster."""
    chunks = _chunks(stream)
    head = next(chunks, b"")
    # A crash or `copytruncate` leaves NULs at the start of a log, which would read as UTF-32.
    if head.startswith(bytes(4)):
        head = next(filter(None, (it.lstrip(b"\0") for it in chain([head], chunks))), b"")
    encoding = json.detect_encoding(head)
    # A crash leaves runs of NULs in a log, so those prove nothing.
    if looks_binary(head[:1024].decode(encoding, "replace").replace("\0", "")):
        raise UnreadableError("it is binary data: unpack it, or print it with journalctl")
    if encoding == "utf-8" and (b"\n" in head or b"\r" not in head):
        return chain([head], chunks)
    texts = codecs.iterdecode(chain([head], chunks), encoding, errors="replace")
    return (text.replace("\r", "\n").encode() for text in texts)


def _chunks(stream: BinaryIO) -> Iterator[bytes]:
    assert isinstance(stream, io.BufferedReader)
    source = gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream
    try:
        while chunk := source.read(_CHUNK):
            yield chunk
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UnreadableError(f"its gzip data is damaged ({error})") from None


def _gunzip(data: bytes | bytearray) -> bytes:
    try:
        plain = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except EOFError:
        raise UnreadableError("its gzip data is cut off") from None
    except (OSError, zlib.error) as error:
        raise UnreadableError(f"its gzip data is damaged ({error})") from None
    if len(plain) > MAX_BYTES:
        raise UnreadableError(f"its gzip data is larger than the limit of {MAX_BYTES >> 20} MiB")
    return plain


def looks_binary(text: str) -> bool:
    head = text[:1024]
    return bool(_NEVER_IN_TEXT.search(head)) or head.count("\ufffd") > len(head) / 10


def printable(text: str) -> str:
    """Escape control characters, and characters that change the direction of text."""
    if text.isascii() and text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
