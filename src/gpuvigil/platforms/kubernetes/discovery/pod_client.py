"""Reaches a node's exporter, hostengine and logs: directly, or through the API server's proxy."""

from collections.abc import Awaitable
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec

from gpuvigil.clients import agent as agents
from gpuvigil.clients import exporter
from gpuvigil.clients.access import Access
from gpuvigil.clients.hostengine import ask_hostengine
from gpuvigil.clients.http import Http, Reply, RequestError, RequestFailure
from gpuvigil.core.interfaces import LongPoll
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import Agent
from gpuvigil.core.model.scrape import REFUSED, Failure, Page
from gpuvigil.core.monitoring.causes import Diagnostics, HostengineStatus, LogMatch
from gpuvigil.core.text import clipped
from gpuvigil.formats.logs import dcgm_log
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError, Permission, status_message
from gpuvigil.platforms.kubernetes.discovery.operand_pods import OperandPods, Topology
from gpuvigil.platforms.kubernetes.discovery.pods import PodFacts

_READ_LOGS = Permission("get", "pods/log")
_LOG_TAIL = {"tailLines": 200, "limitBytes": 256 * 1024}
_GONE = Failure(Code.NO_ACCESS, "the pod was deleted during the check", "Run the check again.")
_WANTS_TLS = b"HTTP request to an HTTPS server"
_TRY_DIRECT = "Run gpuvigil inside the cluster, with `--via direct`."


@dataclass(frozen=True)
class PodClient:
    api: Api
    http: Http
    access: Access
    """The credentials for exporters."""
    direct: bool

    async def scrape(self, operands: OperandPods, url: str) -> Page | Failure:
        if self.direct:
            result = await exporter.scrape(self.http, url, self.access)
        else:
            result = await self._scrape_by_proxy(operands, url)
        pod = operands.exporter
        probe_passes = pod and pod.spec.port_is_probed and pod.status.ready
        refused = isinstance(result, Failure) and result.reason == REFUSED
        if refused and pod and pod.spec.loopback_only:
            remedy = (
                "Find the proxy in front of the exporter, which is often another container of "
                "its pod, and audit its address: `gpuvigil audit URL`"
            )
            return Failure(Code.NO_ACCESS, "it listens on its pod's loopback only", remedy)
        if refused and probe_passes:
            return Failure(
                Code.NO_ACCESS,
                "its port refuses our connection, but the kubelet's probe of it passes",
                "Allow gpuvigil in the network policy or firewall, or change `--via` to `direct` "
                "or `proxy`.",
            )
        return result

    async def fetch_report(
        self, operands: OperandPods, agent: Agent, long_poll: LongPoll | None
    ) -> ReceivedReport | AgentUnreachable:
        if self.direct:
            return await agents.fetch_report(self.http, agent, self.access, long_poll)
        if not (pod := operands.agent or operands.exporter):
            return AgentUnreachable("the agent's pod has gone")
        base = _pod_proxy_path(pod, agent.url)

        def send(path: str, wait: float) -> Awaitable[Reply]:
            return self.api.send(base + path, patience=wait)

        return await agents.fetch_report_through(send, agent, self.access.key, long_poll)

    async def collect_diagnostics(self, operands: OperandPods) -> Diagnostics:
        hostengine = await self.hostengine_status(operands)
        if hostengine.gpus == 0:
            return Diagnostics(hostengine)
        try:
            return Diagnostics(
                hostengine, await self._log_match(operands, only_engine=bool(hostengine.gpus))
            )
        except ApiError as error:
            if hostengine.gpus:
                return Diagnostics(hostengine)
            return Diagnostics(
                HostengineStatus(
                    None, f"{hostengine.detail}; the logs cannot be read: {error.with_rule}"
                )
            )

    async def hostengine_status(self, operands: OperandPods) -> HostengineStatus:
        if operands.topology is Topology.EMBEDDED:
            return HostengineStatus(None, "it runs with the exporter, where it cannot be asked")
        if operands.hostengine and operands.hostengine.trouble:
            return HostengineStatus(
                None, f"{operands.hostengine.title} {operands.hostengine.trouble}"
            )
        if not operands.hostengine_address:
            return HostengineStatus(None, "no hostengine pod is on this node")
        if not self.direct:
            return HostengineStatus(None, "the API server's proxy carries only HTTP")
        return await ask_hostengine(*operands.hostengine_address, self.http.timeout)

    async def evidence(self, operands: OperandPods, url: str | None) -> dict[str, str]:
        texts = {}
        if url and self.direct:
            texts = await exporter.page_evidence(self.http.request(url, self.access))
        elif url:
            texts = await exporter.page_evidence(
                self.api.send(f"{_proxy_path(operands, url)}/metrics")
            )
        agent = None if operands.agent_is_exporter else operands.agent
        for pod in filter(None, (operands.exporter, operands.hostengine, operands.driver, agent)):
            texts[f"{pod.role} status"] = f"{pod.title} {msgspec.json.encode(pod.status).decode()}"
            try:
                texts[f"{pod.role} log"] = await self.log_tail(pod)
            except ApiError as error:
                texts[f"{pod.role} log"] = f"({error})"
        return texts

    async def log_tail(self, pod: PodFacts) -> str:
        """Return the end of the pod's log. Raises ApiError."""
        path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/log"
        log = await self.api.read(path, _READ_LOGS, {"container": pod.status.name, **_LOG_TAIL})
        return log.decode(errors="replace")

    async def _log_match(self, operands: OperandPods, only_engine: bool) -> LogMatch | None:
        pod, hostengine = operands.exporter, operands.hostengine
        holder = pod if operands.topology is Topology.EMBEDDED else hostengine
        log_match = (
            dcgm_log.hostengine_log_match(await self.log_tail(holder), holder.title)
            if holder
            else None
        )
        if log_match or only_engine or not pod or pod is holder:
            return log_match
        same_engine = bool(
            hostengine and hostengine.since and pod.since and hostengine.since <= pod.since
        )
        return dcgm_log.exporter_log_match(await self.log_tail(pod), pod.title, same_engine)

    async def _scrape_by_proxy(self, operands: OperandPods, url: str) -> Page | Failure:
        if not operands.exporter and not operands.has_aks_exporter:
            return _GONE
        base = _proxy_path(operands, url)
        permission = Permission("get", "pods/proxy" if operands.exporter else "nodes/proxy")
        try:
            reply = await self.api.send(f"{base}/metrics")
            if reply.status == 400 and _WANTS_TLS in reply.body:
                base = base.replace("/http:", "/https:")
                reply = await self.api.send(f"{base}/metrics")
            return self._result_of(reply, permission)
        except RequestError as error:
            if error.fault in (RequestFailure.CUT_OFF, RequestFailure.TOO_LARGE):
                return exporter.failure_of(error)
            if error.fault is not RequestFailure.STALLED:
                return _no_access(self.api.unreachable(error, permission))
            # The proxy also times out on a blocked port. A hung exporter still answers on /health.
            if await self._answers(f"{base}/health"):
                return exporter.failure_of(error)
            return Failure(Code.NO_ACCESS, "the API server's proxy gets no answer", _TRY_DIRECT)

    async def _answers(self, path: str) -> bool:
        try:
            return status_message(await self.api.send(path)) is None
        except RequestError:
            return False

    def _result_of(self, reply: Reply, permission: Permission) -> Page | Failure:
        said = None if reply.status == 200 else status_message(reply)
        if said is None and reply.status in (401, 403):
            reason = f"HTTP {reply.status}: the API server's proxy passes no credentials on"
            return Failure(Code.NO_ACCESS, reason, _TRY_DIRECT)
        if said is None:
            return exporter.result_of(reply)
        if reply.status in (401, 403):
            return _no_access(self.api.refusal(reply, permission))
        if said.endswith(f"connect: {REFUSED}"):
            return Failure(Code.EXPORTER_DOWN, REFUSED)
        if reply.status == 404:
            return _GONE
        reason = f"the API server's proxy cannot reach it: {clipped(said, 160)}"
        return Failure(Code.NO_ACCESS, reason, _TRY_DIRECT)


def _proxy_path(operands: OperandPods, url: str) -> str:
    if operands.exporter:
        return _pod_proxy_path(operands.exporter, url)
    parts = urlsplit(url)
    return f"/api/v1/nodes/{parts.scheme}:{operands.node.name}:{parts.port}/proxy"


def _pod_proxy_path(pod: PodFacts, url: str) -> str:
    parts = urlsplit(url)
    # A web config means TLS or a password, and the proxy cannot pass a password. So try TLS.
    scheme = pod.spec.scheme or ("https" if pod.spec.has_web_config else parts.scheme)
    return f"/api/v1/namespaces/{pod.namespace}/pods/{scheme}:{pod.name}:{parts.port}/proxy"


def _no_access(error: ApiError) -> Failure:
    return Failure(Code.NO_ACCESS, error.finding.evidence, error.finding.remedy)
