"""Sends one message to a chat, a pager or a webhook, through Apprise.

A notification URL is a credential, so no message or log line contains it.
"""

import logging
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from gpuvigil.clients.daemon_thread import in_daemon_thread
from gpuvigil.core.errors import InputError

_LONGEST_BODY = 3500
# PagerDuty's summary has 1,024 characters. Apprise puts the title and the body there.
_LONGEST_BY_SERVICE = {"Pager Duty": 850}


class Destination:
    def __init__(self, url: str, number: int) -> None:
        """`number` names the URL in messages. Raises InputError."""
        try:
            import apprise
        except ImportError:
            raise InputError(
                "--notify needs Apprise: run `pip install 'gpuvigil[notify]'`"
            ) from None
        for library in map(logging.getLogger, ("apprise", "urllib3")):
            library.handlers, library.propagate = [logging.NullHandler()], False
        asset = apprise.AppriseAsset(
            app_id="gpuvigil",
            app_desc="gpuvigil",
            app_url="",
            image_url_mask="",
            image_url_logo="",
            http_redirects=False,
            async_mode=False,
        )
        self.service: Any = None
        with suppress(ValueError):
            self.service = apprise.Apprise.instantiate(url, asset) or apprise.Apprise.instantiate(
                _as_json_webhook(url), asset
            )
        if not self.service or len(url.split()) > 1:
            raise InputError(
                f"--notify: URL {number} is not valid. Give a webhook's https:// address, or an "
                "Apprise URL such as pagerduty://KEY@APIKEY"
            )
        name = str(self.service.service_name)
        self.title = f"URL {number} ({name})"
        self.longest_body = min(
            self.service.body_maxlen, _LONGEST_BY_SERVICE.get(name, _LONGEST_BODY)
        )
        self._apprise = apprise.Apprise(self.service, asset=asset)

    async def send(self, title: str, body: str, level: str) -> bool:
        """Return whether the service took the message. `level` is one of Apprise's types."""
        # An exception of a plugin can quote the URL.
        with suppress(Exception):
            notify = partial(self._apprise.notify, body, title, level, body_format="text")
            return bool(await in_daemon_thread(notify))
        return False


def _as_json_webhook(url: str) -> str:
    """Return Apprise's URL for posting JSON to this address. Its query keys start with a dash."""
    parts = urlsplit(url)
    query = "&".join(f"-{it}" for it in parts.query.split("&") if it)
    scheme = {"http": "json", "https": "jsons"}.get(parts.scheme, "")
    return parts._replace(scheme=scheme, query=query).geturl()
