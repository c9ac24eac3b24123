"""What all platforms share whose exporters and agents are reached by their own addresses."""

from dataclasses import dataclass

from gpuvigil.clients import agent as agents
from gpuvigil.clients import exporter
from gpuvigil.clients.access import Access
from gpuvigil.clients.http import Http
from gpuvigil.core.interfaces import News
from gpuvigil.core.model.agent_report import Silence, Witness
from gpuvigil.core.model.inventory import Agent, Exporter, Node
from gpuvigil.core.model.restart_targets import Controls, Refusal, Why
from gpuvigil.core.model.scrape import Failure, Page

NO_COMMAND = Controls(veto=Refusal(Why.NOT_OURS, "give --restart-command to have it restarted"))


@dataclass
class Direct:
    http: Http
    access: Access

    async def scrape(self, node: Node) -> Page | Failure:
        assert isinstance(node.source, Exporter)
        return await exporter.scrape(self.http, node.source.url, self.access)

    async def hear(self, node: Node, agent: Agent, news: News | None = None) -> Witness | Silence:
        return await agents.hear(self.http, agent, self.access, news)

    async def evidence(self, node: Node) -> dict[str, str]:
        assert isinstance(node.source, Exporter)
        return await exporter.page_evidence(self.http.request(node.source.url, self.access))
