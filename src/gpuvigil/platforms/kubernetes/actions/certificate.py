"""Creates the webhook's TLS certificate when the chart is installed with `helm template`."""

import base64
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec import Struct

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.injection import WEBHOOK_CONFIGURATION
from gpuvigil.formats.kubernetes.meta import Metadata
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError, Permission

SECRET = "gpuvigil-webhook-own"
_GROUP, _CONFIGURATIONS = "admissionregistration.k8s.io", "mutatingwebhookconfigurations"
_LIFE = timedelta(days=3650)


class _Secret(Struct):
    metadata: Metadata
    data: dict[str, bytes] = {}


class _Webhook(Struct):
    name: str


class _Configuration(Struct):
    webhooks: list[_Webhook]


async def ensure_certificate(api: Api, namespace: str) -> dict[str, bytes]:
    """Return the certificate files, and make the API server trust them. Raises PlatformError."""
    try:
        files = await _stored_files(api, namespace)
        path = f"/apis/{_GROUP}/v1/{_CONFIGURATIONS}/{WEBHOOK_CONFIGURATION}"
        found = await api.get(path, Permission("get", _CONFIGURATIONS, _GROUP), _Configuration)
        client = {"caBundle": base64.b64encode(files["tls.crt"]).decode()}
        patch = {"webhooks": [{"name": it.name, "clientConfig": client} for it in found.webhooks]}
        await api.write(
            "PATCH", path, _CONFIGURATIONS, patch, _GROUP, patch="strategic-merge-patch"
        )
    except ApiError as error:
        raise PlatformError(error.with_rule) from None
    return files


async def _stored_files(api: Api, namespace: str) -> dict[str, bytes]:
    """Read the certificate from its Secret, or create it. The first replica to write wins."""
    path = f"/api/v1/namespaces/{namespace}/secrets/{SECRET}"
    while True:
        secret: _Secret = await api.get(path, Permission("get", "secrets"), _Secret)
        if {"tls.crt", "tls.key"} <= secret.data.keys():
            return {name: secret.data[name] for name in ("tls.crt", "tls.key")}
        files = _self_signed(f"gpuvigil-webhook.{namespace}.svc")
        patch = {"metadata": {"resourceVersion": secret.metadata.resource_version}, "data": files}
        try:
            await api.write("PATCH", path, "secrets", patch)
        except ApiError as error:
            if error.status != 409:
                raise


def _self_signed(host: str) -> dict[str, bytes]:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gpuvigil-webhook")])
    certificate = (
        x509.CertificateBuilder(
            name,
            name,
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(1),
            now + _LIFE,
        )
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, unencrypted = serialization.Encoding.PEM, serialization.NoEncryption()
    return {
        "tls.crt": certificate.public_bytes(pem),
        "tls.key": key.private_bytes(pem, serialization.PrivateFormat.PKCS8, unencrypted),
    }
