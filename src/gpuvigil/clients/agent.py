"""Fetches an agent's report, and checks that it is new and correctly signed."""

import hmac
import ipaddress
import secrets
import ssl
from collections.abc import Awaitable, Callable
from urllib.parse import urlencode

from gpuvigil.clients.access import Access
from gpuvigil.clients.http import Http, Reply, RequestError
from gpuvigil.core.interfaces import LongPoll
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.model.inventory import Agent
from gpuvigil.core.text import clipped
from gpuvigil.formats.agent_report import PATH, SIGNATURE, read_report, signature
from gpuvigil.formats.text import UnreadableError, unpack

Send = Callable[[str, float], Awaitable[Reply]]
"""Sends a GET for a path and query. The agent may delay its answer for that many seconds."""


async def fetch_report(
    http: Http, agent: Agent, access: Access, long_poll: LongPoll | None
) -> ReceivedReport | AgentUnreachable:
    def send(path: str, wait: float) -> Awaitable[Reply]:
        return http.poll(agent.url + path, access, patience=wait)

    verified = not access.tls or access.tls.verify_mode is ssl.CERT_REQUIRED
    over_tls = agent.url.startswith("https:") and verified
    return await fetch_report_through(send, agent, access.key, long_poll, over_tls)


async def fetch_report_through(
    send: Send, agent: Agent, key: bytes | None, long_poll: LongPoll | None, over_tls: bool = False
) -> ReceivedReport | AgentUnreachable:
    nonce = secrets.token_hex(16)
    query = {
        "nonce": nonce,
        **({"after": long_poll.after, "wait": long_poll.wait} if long_poll else {}),
    }
    try:
        reply = await send(f"{PATH}?{urlencode(query)}", long_poll.wait if long_poll else 0)
        if reply.status != 200:
            return AgentUnreachable(f"the agent's {PATH} answers HTTP {reply.status}")
        body = unpack(reply.body)
        given = reply.headers.get(SIGNATURE, "").encode(errors="replace")
        if key and not hmac.compare_digest(given, signature(key, body).encode()):
            return AgentUnreachable("the agent's report is not signed with the key in --key-file")
        report = read_report(body)
    except RequestError as error:
        return AgentUnreachable(f"the agent cannot be reached: {error}")
    except UnreadableError as error:
        return AgentUnreachable(f"the agent's report cannot be read: {clipped(str(error), 160)}")
    if report.nonce != nonce:
        return AgentUnreachable("the agent's report is an old copy: it has the wrong nonce")
    # All agents share the key, so check the name: an attacker could relay the request to another
    # node.
    signed = bool(key) and _is_same_host(agent.host, report.node)
    return ReceivedReport(report, agent.is_ours or over_tls or signed)


def _is_same_host(asked: str, told: str) -> bool:
    try:
        return bool(ipaddress.ip_address(asked))
    except ValueError:
        short = asked.partition(".")[0].lower()
        return short in ("", "localhost", told.partition(".")[0].lower())
