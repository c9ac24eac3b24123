"""Evicts one pod through the Eviction API, which obeys disruption budgets."""

from contextlib import suppress

import msgspec
from msgspec import Struct

from gpuvigil.clients.http import Payload, RequestError
from gpuvigil.core.model.remediation import Wait
from gpuvigil.formats.kubernetes.pods import PodObject
from gpuvigil.formats.text import UnreadableError, unpack
from gpuvigil.platforms.kubernetes.client.api import Api, Permission
from gpuvigil.platforms.kubernetes.remediation.pods import title_of

_EVICT = Permission("create", "pods/eviction")


class _Cause(Struct):
    reason: str = ""
    message: str = ""


class _Details(Struct):
    causes: list[_Cause] = []


class _Status(Struct):
    details: _Details = msgspec.field(default_factory=_Details)


async def evict(api: Api, pod: PodObject) -> Wait:
    """Return what there is to wait for now. Raises ApiError if the server cannot be reached."""
    meta, title = pod.metadata, title_of(pod)
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": meta.name, "namespace": meta.namespace},
        "deleteOptions": {"preconditions": {"uid": meta.uid}},
    }
    path = f"/api/v1/namespaces/{meta.namespace}/pods/{meta.name}/eviction"
    payload = Payload(msgspec.json.encode(eviction), "application/json")
    try:
        # A disruption budget also answers 429, and the next poll tries again.
        reply = await api.send(path, method="POST", payload=payload, waits_if_busy=False)
    except RequestError as error:
        raise api.unreachable(error, _EVICT) from None
    if reply.status < 300 or reply.status in (404, 409):
        return Wait("pods", f"{title} is stopping")
    with suppress(msgspec.DecodeError, UnicodeError, UnreadableError):
        for cause in msgspec.json.decode(unpack(reply.body), type=_Status).details.causes:
            if cause.reason == "DisruptionBudget":
                return Wait("disruption-budget", f"{title} cannot be evicted: {cause.message}")
    return Wait("eviction", f"{title} cannot be evicted: {api.refusal(reply, _EVICT).with_rule}")
