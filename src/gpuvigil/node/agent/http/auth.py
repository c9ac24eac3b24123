"""Checks TLS and basic auth for the agent, as Prometheus's exporter-toolkit does."""

import asyncio
import base64
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuvigil.node.server import Tls

_MOST_REMEMBERED = 64


@dataclass
class WebAuth:
    tls: Tls | None = None
    users: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The bcrypt hash of each user's password."""
    headers: Mapping[str, str] = field(default_factory=dict)
    _admitted: set[bytes] = field(default_factory=set, repr=False)
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def admits(self, authorization: str) -> bool:
        """Check an Authorization header.

        bcrypt is slow, so it runs in a thread and successes are cached.
        """
        if not self.users:
            return True
        import hashlib

        digest = hashlib.sha256(authorization.encode()).digest()
        if digest in self._admitted:
            return True
        scheme, _, encoded = authorization.partition(" ")
        try:
            name, _, password = base64.b64decode(encoded).partition(b":")
        except ValueError:
            return False
        if scheme.lower() != "basic":
            return False
        async with self._turn:
            matches = await asyncio.to_thread(
                self._matches, name.decode(errors="replace"), password
            )
        if matches and len(self._admitted) < _MOST_REMEMBERED:
            self._admitted.add(digest)
        return matches

    def _matches(self, name: str, password: bytes) -> bool:
        import bcrypt

        # Take as long for an unknown user as for a known one. Like Go, use the first 72 bytes.
        hashed = self.users.get(name) or next(iter(self.users.values()))
        return bcrypt.checkpw(password[:72], hashed.encode()) and name in self.users
