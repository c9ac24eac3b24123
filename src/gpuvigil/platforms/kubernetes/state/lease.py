"""Elects the leader with a Kubernetes Lease, so that two replicas never both act."""

import asyncio
import logging
import math
import socket
import uuid
from contextlib import suppress
from datetime import UTC, datetime

from gpuvigil.formats.kubernetes.lease import LeaseObject
from gpuvigil.platforms.kubernetes.client.api import OURS, Api, ApiError, Permission

log = logging.getLogger(__name__)

_GROUP = "coordination.k8s.io"


def lease_name(fleet: str) -> str:
    return f"gpuvigil.{fleet}".removesuffix(".")


class Lease:
    """The Lease of a fleet.

    Other hosts' clocks are not trusted: a lease has expired when we have seen it unchanged for its
    whole duration. The holder stops acting after two thirds of that time.
    """

    def __init__(self, api: Api, namespace: str, duration: float, fleet: str = "") -> None:
        self._api, self._name = api, lease_name(fleet)
        self._path = f"/apis/{_GROUP}/v1/namespaces/{namespace}/leases"
        self._duration = duration
        self._identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        self._now = asyncio.get_running_loop().time
        self._held_until = -math.inf
        self._last_change = ("", 0.0)

    @property
    def held(self) -> bool:
        return self._now() < self._held_until

    async def keep(self) -> None:
        said = ""
        try:
            while True:
                try:
                    message = await self._claim()
                except ApiError as error:
                    message = (
                        said if error.status == 409 else f"cannot take the lease: {error.with_rule}"
                    )
                if message != said:
                    log.warning("%s", said := message)
                await asyncio.sleep(self._duration / 6)
        finally:
            if self.held:
                self._held_until = -math.inf
                with suppress(ApiError, TimeoutError):
                    await asyncio.wait_for(self._give_up(), 2)

    async def is_in_use(self) -> bool:
        """Return whether a watch in any namespace renews its lease. Raises ApiError."""
        before = await self._all_held()
        await asyncio.sleep(max(before.values(), default=0))
        return bool((await self._all_held()).keys() - before.keys())

    async def _all_held(self) -> dict[str, int]:
        """Return the duration of each held lease, by its resourceVersion."""
        try:
            leases, _ = await self._api.list(
                f"/apis/{_GROUP}/v1/leases",
                Permission("list", "leases", _GROUP),
                LeaseObject,
                lambda it: it,
                {"labelSelector": ",".join(f"{key}={value}" for key, value in OURS.items())},
            )
        except ApiError as error:
            if error.status != 403:
                raise
            leases = [await self._read()]
        held = (it for it in leases if it.spec.holder_identity)
        return {it.metadata.resource_version: it.spec.lease_duration_seconds for it in held}

    async def _claim(self) -> str:
        asked_at, lease = self._now(), await self._read()
        version, holder = lease.metadata.resource_version, lease.spec.holder_identity
        if version != self._last_change[0]:
            self._last_change = version, self._now()
        unchanged_for = asked_at - self._last_change[1]
        if (
            holder
            and holder != self._identity
            and unchanged_for < lease.spec.lease_duration_seconds
        ):
            self._held_until = -math.inf
            return f"standby: the leader is {holder}"
        await self._write(version, self._identity)
        self._held_until = asked_at + self._duration * 2 / 3
        return "this replica is the leader"

    async def _give_up(self) -> None:
        lease = await self._read()
        if lease.spec.holder_identity == self._identity:
            await self._write(lease.metadata.resource_version, None)

    async def _read(self) -> LeaseObject:
        try:
            lease: LeaseObject = await self._api.get(
                f"{self._path}/{self._name}", Permission("get", "leases", _GROUP), LeaseObject
            )
        except ApiError as error:
            if error.status != 404:
                raise
            return LeaseObject()
        return lease

    async def _write(self, version: str, holder: str | None) -> None:
        body = {
            "metadata": {"name": self._name, "labels": OURS, "resourceVersion": version},
            "spec": {
                "holderIdentity": holder,
                "leaseDurationSeconds": math.ceil(self._duration),
                "renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
            },
        }
        method, path = ("PUT", f"{self._path}/{self._name}") if version else ("POST", self._path)
        await self._api.write(method, path, "leases", body, _GROUP)
