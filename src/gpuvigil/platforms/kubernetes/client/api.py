"""Sends requests to the API server, with retries, renewed credentials and paged lists."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Struct, field

from gpuvigil.clients.access import Access
from gpuvigil.clients.http import Http, Payload, Reply, RequestError, RequestFailure
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.text import clipped
from gpuvigil.formats.text import UnreadableError, unpack
from gpuvigil.platforms.kubernetes.client.credentials import Credentials

PAGE_SIZE = 250
OURS = {"app.kubernetes.io/managed-by": "gpuvigil"}

_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
# An admission policy or webhook also answers 403, and no RBAC rule would help.
_DENIED = "denied"
_MOST_TRIES = 6
_LONGEST_BACKOFF = 10.0
# The Date header has whole seconds.
_CLOCK_SLACK = 5.0

Item = TypeVar("Item")
Kept = TypeVar("Kept")


class Permission(Struct, frozen=True):
    verb: str
    resource: str
    group: str = ""

    @property
    def rule(self) -> str:
        return (
            f'{{apiGroups: ["{self.group}"], resources: [{self.resource}], verbs: [{self.verb}]}}'
        )


class ApiError(Exception):
    """A failed request. `status` is None if there was no readable answer."""

    def __init__(self, status: int | None, reason: str, permission: Permission) -> None:
        super().__init__(reason)
        self.status = status
        self.permission = permission

    @property
    def with_rule(self) -> str:
        return f"{self} (the rule is {self.permission.rule})" if self.status == 403 else str(self)

    @property
    def finding(self) -> Finding:
        if self.status == 403:
            remedy = (
                "Add this rule to the ClusterRole of the user or service account that runs "
                f"gpuvigil: `{self.permission.rule}`"
            )
        elif self.status == 401:
            remedy = "Log in again or renew the token, until `kubectl get nodes` works."
        else:
            remedy = (
                "Check the kubeconfig's context and the connection to the API server: `kubectl "
                "get nodes`"
            )
        return Finding(Code.NO_ACCESS, str(self), remedy)


class _Status(Struct):
    kind: str
    message: str = ""


class _ListMeta(Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = field(name="continue", default="")


class _List(Struct, Generic[Item]):
    metadata: _ListMeta
    items: list[Item] | None


def status_message(reply: Reply) -> str | None:
    """Return the message of a Status object, or None if the API server did not write the answer."""
    with suppress(msgspec.DecodeError, UnicodeError, UnreadableError):
        status = msgspec.json.decode(unpack(reply.body), type=_Status)
        return status.message if status.kind == "Status" else None
    return None


class Api:
    def __init__(self, http: Http, server: str, credentials: Credentials) -> None:
        self.server = server
        self._http = http
        self._credentials = credentials
        self._had_credentials = False
        self._booted = time.time() - time.monotonic()

    def now(self) -> float:
        """Return the time on the API server's clock."""
        return self._booted + time.monotonic()

    async def send(
        self,
        path: str,
        query: Mapping[str, str | int] = {},
        method: str = "GET",
        payload: Payload | None = None,
        patience: float = 0.0,
        waits_if_busy: bool = True,
    ) -> Reply:
        """Send a request, and retry after a 401 or a 429. Raises RequestError."""
        url = f"{self.server}{path}?{urlencode(query)}".removesuffix("?")
        access = await self._access()
        renewed = not self._credentials.renewable
        for attempt in range(1, _MOST_TRIES + 1):
            asked_at = self.now()
            reply = await self._http.request(url, access, method, payload, patience)
            # An answer through the pod proxy has the date of the pod's node.
            if "/proxy/" not in path:
                self._note_date(reply, asked_at)
            if reply.status == 401 and not renewed and status_message(reply) is not None:
                access, renewed = await self._access(refused=access), True
            elif reply.status == 429 and waits_if_busy and attempt < _MOST_TRIES:
                asked = reply.headers.get("Retry-After", "")
                pause = int(asked) if asked.isdecimal() else 2**attempt / 4
                await asyncio.sleep(min(pause, _LONGEST_BACKOFF))
            else:
                break
        return reply

    async def read(
        self, path: str, permission: Permission, query: Mapping[str, str | int] = {}
    ) -> bytes | bytearray:
        """Send a POST, PUT, PATCH or DELETE. Raises ApiError."""
        try:
            reply = await self.send(path, query)
            if reply.status == 200:
                return unpack(reply.body)
        except (RequestError, UnreadableError) as error:
            raise self.unreachable(error, permission) from None
        raise self.refusal(reply, permission)

    async def get(
        self, path: str, permission: Permission, shape: Any, query: Mapping[str, str | int] = {}
    ) -> Any:
        try:
            return msgspec.json.decode(await self.read(path, permission, query), type=shape)
        except (msgspec.DecodeError, UnicodeError) as error:
            reason = f"{self.server} does not answer as an API server does: {error}"
            raise ApiError(None, reason, permission) from None

    async def list(
        self,
        path: str,
        permission: Permission,
        shape: type[Item],
        keep: Callable[[Item], Kept | None],
        query: Mapping[str, str | int] = {},
    ) -> tuple[list[Kept], str]:
        """List page by page. Return `keep(item)` for each item, and the list's resourceVersion."""
        kept: list[Kept] = []
        paging: dict[str, str | int] = {"limit": PAGE_SIZE}
        restarted = False
        while True:
            try:
                page = await self.get(path, permission, _List[shape], {**query, **paging})  # type: ignore[valid-type]
            except ApiError as error:
                # A continue token expires when etcd is compacted.
                if error.status != 410 or restarted:
                    raise
                kept, paging, restarted = [], {"limit": PAGE_SIZE}, True
                continue
            kept += [it for it in map(keep, page.items or ()) if it is not None]
            if not page.metadata.next_page:
                return kept, page.metadata.resource_version
            paging["continue"] = page.metadata.next_page

    async def write(
        self,
        method: str,
        path: str,
        resource: str,
        body: object,
        group: str = "",
        query: Mapping[str, str] = {},
        patch: str = "merge-patch",
    ) -> None:
        """Send a POST, PUT, PATCH or DELETE. Raises ApiError."""
        permission = Permission(_VERBS[method], resource, group)
        kind = f"application/{patch}+json" if method == "PATCH" else "application/json"
        try:
            reply = await self.send(path, query, method, Payload(msgspec.json.encode(body), kind))
        except RequestError as error:
            raise self.unreachable(error, permission) from None
        if reply.status >= 300:
            raise self.refusal(reply, permission)

    async def watch(
        self,
        path: str,
        permission: Permission,
        query: Mapping[str, str],
        seconds: float,
        on_line: Callable[[bytes], None],
    ) -> None:
        """Watch a collection until the server ends the watch after `seconds`. Raises ApiError."""
        asked = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": math.ceil(seconds),
        }
        path = f"{path}?{urlencode({**query, **asked})}"
        await self.read_lines(path, permission, math.ceil(seconds), on_line)

    async def read_lines(
        self, path: str, permission: Permission, patience: float, on_line: Callable[[bytes], None]
    ) -> None:
        """Read an answer of any size, line by line. Raises ApiError."""
        url, deadline = self.server + path, self._http.timeout + patience
        try:
            reply = await self._http.follow(url, await self._access(), deadline, on_line)
        except RequestError as error:
            raise self.unreachable(error, permission) from None
        if reply.status != 200:
            raise self.refusal(reply, permission)

    def _note_date(self, reply: Reply, asked_at: float) -> None:
        with suppress(ValueError):
            date = parsedate_to_datetime(reply.headers.get("Date", "")).timestamp()
            if not asked_at - _CLOCK_SLACK <= date <= self.now() + _CLOCK_SLACK:
                self._booted = date - time.monotonic()

    async def _access(self, refused: Access | None = None) -> Access:
        """Get credentials. A first failure is bad input. A failed renewal may be temporary."""
        try:
            access = await self._credentials.access(refused)
        except InputError as error:
            if not self._had_credentials:
                raise
            raise RequestError(RequestFailure.UNREACHABLE, str(error)) from None
        self._had_credentials = True
        return access

    def unreachable(self, error: Exception, permission: Permission) -> ApiError:
        return ApiError(None, f"cannot reach the API server at {self.server}: {error}", permission)

    def refusal(self, reply: Reply, permission: Permission) -> ApiError:
        if reply.status == 401:
            reason = (
                f"the API server at {self.server} refuses the credentials: they are expired or "
                "wrong"
            )
        elif reply.status == 403 and _DENIED not in (status_message(reply) or ""):
            reason = f"there is no permission to {permission.verb} {permission.resource}"
        else:
            said = clipped(status_message(reply) or "no reason given", 200)
            what = f"{permission.verb} {permission.resource}"
            reason = f"the API server answers HTTP {reply.status} to {what}: {said}"
        return ApiError(reply.status, reason, permission)
