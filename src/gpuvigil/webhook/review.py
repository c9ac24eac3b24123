"""Answers an AdmissionReview. It never denies a request."""

import logging
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw

from gpuvigil.config.webhook import WebhookConfig
from gpuvigil.core.errors import InputError
from gpuvigil.formats.kubernetes.dra import ClaimObject
from gpuvigil.formats.kubernetes.meta import ApiObject
from gpuvigil.formats.text import printable
from gpuvigil.webhook.claims import mutate_claim
from gpuvigil.webhook.patch import Changes, warn
from gpuvigil.webhook.pods import Pod, mutate_pod

log = logging.getLogger(__name__)

_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class _Kind(ApiObject, frozen=True):
    kind: str
    group: str = ""


class _Request(ApiObject, frozen=True):
    uid: Annotated[str, Meta(min_length=1)]
    kind: _Kind
    operation: str
    object: Raw = Raw(b"null")


class _Review(ApiObject, frozen=True):
    api_version: Literal["admission.k8s.io/v1"]
    kind: Literal["AdmissionReview"]
    request: _Request


def answer(body: bytes, settings: WebhookConfig) -> bytes:
    """Return the response. Raises InputError if the body is not an AdmissionReview."""
    try:
        review = msgspec.json.decode(body, type=_Review)
    except _UNREADABLE as error:
        raise InputError(
            f"this is not an AdmissionReview of admission.k8s.io/v1: {error}"
        ) from None
    changes = _changes(review.request, settings)
    response: dict[str, object] = {"uid": review.request.uid, "allowed": True}
    if changes.patch:
        # msgspec writes bytes as base64, as Go reads them.
        response |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(changes.patch)}
    if changes.warnings:
        response["warnings"] = [f"gpuvigil: {it}" for it in changes.warnings]
        # A controller creates these objects, so no person sees the response.
        log.warning("%s", printable(f"{review.request.kind.kind}: {'; '.join(changes.warnings)}"))
    return msgspec.json.encode(
        {"apiVersion": review.api_version, "kind": review.kind, "response": response}
    )


def _changes(request: _Request, settings: WebhookConfig) -> Changes:
    """Change objects only on creation: containers and a claim's spec are immutable."""
    try:
        match request.operation, request.kind.group, request.kind.kind:
            case "CREATE", "", "Pod":
                return mutate_pod(msgspec.json.decode(request.object, type=Pod), settings)
            case "CREATE", "resource.k8s.io", "ResourceClaim":
                return mutate_claim(msgspec.json.decode(request.object, type=ClaimObject))
    except _UNREADABLE as error:
        return warn(f"not changed, since it cannot be read: {error}")
    return Changes()
