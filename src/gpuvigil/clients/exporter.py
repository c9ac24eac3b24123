"""Scrapes an exporter once, and returns its page or the reason why there is none."""

import re
from collections.abc import Awaitable
from urllib.parse import urljoin, urlsplit

from gpuvigil.clients.access import Access
from gpuvigil.clients.http import Http, Reply, RequestError, RequestFailure
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.scrape import Failure, Page
from gpuvigil.core.text import clipped
from gpuvigil.formats.metrics.host_label import host_label
from gpuvigil.formats.metrics.layout import read_repeated_page
from gpuvigil.formats.text import UnreadableError, decode

MAX_REDIRECTS = 5

_XID_ROW = re.compile(r"^dcgm_\w*xid_error.*", re.MULTILINE | re.IGNORECASE)
_CODES = {
    RequestFailure.UNREACHABLE: Code.NO_ACCESS,
    RequestFailure.TLS: Code.NO_ACCESS,
    RequestFailure.REFUSED: Code.EXPORTER_DOWN,
    RequestFailure.CLOSED: Code.EXPORTER_DOWN,
    RequestFailure.STALLED: Code.EXPORTER_HUNG,
    RequestFailure.CUT_OFF: Code.EXPORTER_HUNG,
    RequestFailure.NOT_HTTP: Code.NOT_METRICS,
    RequestFailure.TOO_LARGE: Code.NOT_METRICS,
}
_TLS_REMEDY = (
    "Check that the address's scheme matches the exporter's. For TLS, give its CA with "
    "`--ca-file`, the name on its certificate with `--tls-server-name`, and `--client-cert` if "
    "it asks for one."
)


async def scrape(http: Http, url: str, access: Access) -> Page | Failure:
    for _ in range(MAX_REDIRECTS + 1):
        try:
            reply = await http.poll(url, access)
        except RequestError as error:
            return failure_of(error)
        if reply.status not in (301, 302, 303, 307, 308) or "Location" not in reply.headers:
            return result_of(reply)
        step = _redirect(url, reply.headers["Location"], access)
        if isinstance(step, Failure):
            return step
        url = step
    return Failure(Code.NOT_METRICS, f"a redirect loop: no page after {MAX_REDIRECTS} redirects")


async def scrape_with_host(http: Http, url: str, access: Access) -> tuple[Page | Failure, str]:
    """Scrape, and also return the page's host label."""
    try:
        reply = await http.request(url, access)
    except RequestError as error:
        return failure_of(error), ""
    result = result_of(reply)
    return result, host_label(decode(reply.body)) if isinstance(result, Page) else ""


def failure_of(error: RequestError) -> Failure:
    remedy = _TLS_REMEDY if error.fault is RequestFailure.TLS else None
    return Failure(_CODES[error.fault], str(error), remedy)


def result_of(reply: Reply) -> Page | Failure:
    if reply.status == 200:
        return read_repeated_page(reply.body)
    head = reply.body[:400].decode(errors="replace").strip().partition("\n")[0]
    if reply.status == 400 and "HTTPS" in head:
        return Failure(
            Code.NO_ACCESS, "the exporter needs TLS, but the request was plain HTTP", _TLS_REMEDY
        )
    # A refusal can echo the credentials, so only the exporter's own errors are quoted.
    quotable = reply.status >= 500 and head.isprintable() and not head.startswith("<")
    return Failure.of_status(reply.status, clipped(head) if quotable else "")


def _redirect(url: str, location: str, access: Access) -> str | Failure:
    """Follow a redirect only to the same server, and never with credentials."""
    try:
        destination = urljoin(url, location)
        here, there = urlsplit(url), urlsplit(destination)
    except ValueError:
        return Failure(Code.NOT_METRICS, "a redirect to an address that is not valid")
    if here[:2] == there[:2] and not access.headers:
        return destination
    shown = f"{there.scheme}://{there.netloc.rpartition('@')[2]}{there.path}"
    return Failure(
        Code.NOT_METRICS,
        f"a redirect to {clipped(shown)}, which is not followed to another server or with "
        "credentials",
        "If that is the exporter, give its address as the target.",
    )


async def page_evidence(request: Awaitable[Reply]) -> dict[str, str]:
    """Return the page as evidence, with the last-XID gauge, which a restart resets."""
    try:
        reply = await request
        text = decode(reply.body)
    except (RequestError, UnreadableError) as error:
        return {"page": f"({error})"}
    if reply.status != 200:
        return {"page": f"(HTTP {reply.status}) {text if reply.status >= 500 else ''}"}
    return {"page": text, "XID gauge": "\n".join(_XID_ROW.findall(text))}
