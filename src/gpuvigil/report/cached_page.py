"""A rendered page. It is kept in gzip, since a large fleet's report has tens of megabytes."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from gpuvigil.node.server import Request, Response

_GZIP = 31


@dataclass(frozen=True)
class CachedPage:
    status: int
    headers: Mapping[str, str]
    packed: list[bytes]
    length: int

    @classmethod
    def of(cls, kind: str, texts: Iterable[str], status: int = 200) -> Self:
        packer, packed, length = zlib.compressobj(1, wbits=_GZIP), list[bytes](), 0
        for text in texts:
            length += len(data := text.encode(errors="replace"))
            packed += filter(None, [packer.compress(data)])
        headers = {
            "Content-Type": f"{kind}; charset=utf-8",
            "X-Content-Type-Options": "nosniff",
            # What a page shows depends on who asks.
            "Cache-Control": "no-store",
        }
        return cls(status, headers, [*packed, packer.flush()], length)

    def response(self, request: Request) -> Response:
        if request.takes_gzip:
            return Response(self.status, self.packed, {**self.headers, "Content-Encoding": "gzip"})
        pieces = map(zlib.decompressobj(_GZIP).decompress, self.packed)
        return Response(self.status, pieces, self.headers, self.length)
