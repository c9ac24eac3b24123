"""The webhook's HTTPS server."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from gpuvigil.clients.reloading_file import ReloadingFile
from gpuvigil.config.webhook import WebhookConfig
from gpuvigil.core.errors import InputError
from gpuvigil.webhook.review import answer

MAX_REQUEST = 4 << 20
"""The API server itself takes no object over 3 MiB."""
_READ_TIMEOUT = 30.0


def reloading_tls(cert_file: Path, key_file: Path) -> ssl.SSLContext:
    """Return a TLS context that reloads the certificate when its files change."""

    def load() -> tuple[ssl.SSLContext, Sequence[Path]]:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            # The empty password makes an encrypted key fail, where OpenSSL would prompt.
            context.load_cert_chain(cert_file, key_file, password="")
        except OSError as error:
            raise InputError(
                f"{cert_file} and {key_file} are not a matching, unencrypted PEM pair: {error}"
            ) from None
        return context, (cert_file, key_file)

    def use_current(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = current()

    current = ReloadingFile(load)
    first = current()
    # OpenSSL calls this also for a client that names no server.
    first.sni_callback = use_current
    return first


@asynccontextmanager
async def serving(
    host: str | None, port: int, tls: ssl.SSLContext, settings: WebhookConfig
) -> AsyncIterator[int]:
    """Serve the webhook, and yield its port."""

    async def mutate(request: web.Request) -> web.Response:
        try:
            async with asyncio.timeout(_READ_TIMEOUT):
                body = await request.read()
            return web.Response(body=answer(body, settings), content_type="application/json")
        except web.HTTPRequestEntityTooLarge:
            return _refusal(413, f"the request is past the limit of {MAX_REQUEST >> 20} MiB")
        except (TimeoutError, ConnectionError, web.RequestPayloadError):
            return _refusal(400, "the request's body is cut off or cannot be decoded")
        except InputError as error:
            return _refusal(400, str(error))

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    application = web.Application(client_max_size=MAX_REQUEST)
    application.add_routes([web.post("/mutate", mutate), web.get("/healthz", healthz)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1, auto_decompress=False)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
        except OSError as error:
            raise InputError(f"cannot listen on {host or ''}:{port}: {error.strerror}") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def _refusal(status: int, reason: str) -> web.Response:
    return web.Response(status=status, text=f"{reason}\n")
