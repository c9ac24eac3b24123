"""Runs `gpuvigil webhook`."""

import asyncio
import logging
from pathlib import Path

from gpuvigil.app.output import never_wait_for_readers
from gpuvigil.app.signals import until_interrupted
from gpuvigil.config.webhook import WebhookConfig
from gpuvigil.webhook.server import reloading_tls, serving

log = logging.getLogger(__name__)


def run_webhook(config: WebhookConfig, cert_file: Path, key_file: Path) -> None:
    async def serve() -> None:
        async with serving(*config.listen, reloading_tls(cert_file, key_file), config) as port:
            log.info("serving on port %d", port)
            await asyncio.Event().wait()

    never_wait_for_readers()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    asyncio.run(until_interrupted(serve()))
