"""Shared code for platforms that reach exporters and agents directly, by their addresses."""

from dataclasses import dataclass

from msgspec import Struct

from gpuvigil.clients import agent as agents
from gpuvigil.clients import exporter
from gpuvigil.clients.access import Access
from gpuvigil.clients.http import Http
from gpuvigil.core.interfaces import LongPoll
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.model.inventory import Agent, Exporter, Node
from gpuvigil.core.model.restart_targets import Refusal, RestartTargets, SkipReason
from gpuvigil.core.model.scrape import Failure, Page
from gpuvigil.formats.address import EXPORTER_PORT

NO_COMMAND = RestartTargets(
    blocker=Refusal(SkipReason.NOT_OURS, "give --restart-command, so that gpuvigil can restart it")
)


class TargetDefaults(Struct, frozen=True):
    """The values for an address that does not give its own."""

    scheme: str = "http"
    port: int = EXPORTER_PORT
    gpus: int | None = None
    agent_port: int | None = None
    """Set where an agent runs beside each exporter."""


@dataclass
class DirectPlatform:
    http: Http
    access: Access

    async def scrape(self, node: Node) -> Page | Failure:
        assert isinstance(node.source, Exporter)
        return await exporter.scrape(self.http, node.source.url, self.access)

    async def fetch_report(
        self, node: Node, agent: Agent, long_poll: LongPoll | None = None
    ) -> ReceivedReport | AgentUnreachable:
        return await agents.fetch_report(self.http, agent, self.access, long_poll)

    async def evidence(self, node: Node) -> dict[str, str]:
        url = node.url
        return await exporter.page_evidence(self.http.request(url, self.access)) if url else {}
