"""Reach a node's exporter, hostengine and logs: directly, or through the API server."""

from collections.abc import Awaitable
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec

from gpuvigil.clients import agent as agents
from gpuvigil.clients import exporter
from gpuvigil.clients.access import Access
from gpuvigil.clients.hostengine import ask_hostengine
from gpuvigil.clients.http import Fault, Http, Reply, RequestError
from gpuvigil.core.interfaces import News
from gpuvigil.core.model.agent_report import Silence, Witness
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import Agent
from gpuvigil.core.model.scrape import REFUSED, Failure, Page
from gpuvigil.core.monitoring.causes import Clue, EngineAnswer, Testimony
from gpuvigil.core.text import clipped
from gpuvigil.formats.logs import dcgm_log
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError, Permission, status_message
from gpuvigil.platforms.kubernetes.discovery.operand_pods import Stack, Topology
from gpuvigil.platforms.kubernetes.discovery.pods import PodFacts

_READ_LOGS = Permission("get", "pods/log")
_LOG_TAIL = {"tailLines": 200, "limitBytes": 256 * 1024}
_GONE = Failure(Code.NO_ACCESS, "the pod went away while we looked", "Look again.")
_WANTS_TLS = b"HTTP request to an HTTPS server"
_TRY_DIRECT = "Audit from inside the cluster, with `--via direct`."


@dataclass(frozen=True)
class Reach:
    api: Api
    http: Http
    access: Access
    """For exporters."""
    direct: bool

    async def scrape(self, stack: Stack, url: str) -> Page | Failure:
        if self.direct:
            result = await exporter.scrape(self.http, url, self.access)
        else:
            result = await self._scrape_by_proxy(stack, url)
        pod = stack.exporter
        probe_passes = pod and pod.spec.port_is_probed and pod.status.ready
        refused = isinstance(result, Failure) and result.reason == REFUSED
        if refused and pod and pod.spec.loopback_only:
            remedy = "Audit the address of the proxy in front of it, as a target."
            return Failure(Code.NO_ACCESS, "it listens on its pod's loopback only", remedy)
        if refused and probe_passes:
            return Failure(
                Code.NO_ACCESS,
                "its port refuses us, while the kubelet's probe of it passes",
                "Let us through the network policy or firewall, or try the other `--via`.",
            )
        return result

    async def hear(self, stack: Stack, agent: Agent, news: News | None) -> Witness | Silence:
        if self.direct:
            return await agents.hear(self.http, agent, self.access, news)
        if not (pod := stack.agent or stack.exporter):
            return Silence("the agent's pod has gone")
        base = _pod_proxy_path(pod, agent.url)

        def send(path: str, wait: float) -> Awaitable[Reply]:
            return self.api.send(base + path, patience=wait)

        return await agents.hear_through(send, agent, self.access.key, news)

    async def inquire(self, stack: Stack) -> Testimony:
        engine = await self.ask_engine(stack)
        if engine.gpus == 0:
            return Testimony(engine)
        try:
            return Testimony(engine, await self._clue(stack, only_engine=bool(engine.gpus)))
        except ApiError as error:
            if engine.gpus:
                return Testimony(engine)
            return Testimony(EngineAnswer(None, f"{engine.detail}; as for logs, {error.with_rule}"))

    async def ask_engine(self, stack: Stack) -> EngineAnswer:
        if stack.topology is Topology.EMBEDDED:
            return EngineAnswer(None, "it runs with the exporter, where it cannot be asked")
        if stack.hostengine and stack.hostengine.trouble:
            return EngineAnswer(None, f"{stack.hostengine.title} {stack.hostengine.trouble}")
        if not stack.engine_address:
            return EngineAnswer(None, "no hostengine pod is on this node")
        if not self.direct:
            return EngineAnswer(None, "the API server's proxy carries only HTTP")
        return await ask_hostengine(*stack.engine_address, self.http.timeout)

    async def evidence(self, stack: Stack, url: str | None) -> dict[str, str]:
        texts = {}
        if url and self.direct:
            texts = await exporter.page_evidence(self.http.request(url, self.access))
        elif url:
            texts = await exporter.page_evidence(
                self.api.send(f"{_proxy_path(stack, url)}/metrics")
            )
        for pod in filter(None, (stack.exporter, stack.hostengine, stack.driver)):
            texts[f"{pod.role} status"] = f"{pod.title} {msgspec.json.encode(pod.status).decode()}"
            try:
                texts[f"{pod.role} log"] = await self.log_tail(pod)
            except ApiError as error:
                texts[f"{pod.role} log"] = f"({error})"
        return texts

    async def log_tail(self, pod: PodFacts) -> str:
        """Raises ApiError."""
        path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/log"
        log = await self.api.read(path, _READ_LOGS, {"container": pod.status.name, **_LOG_TAIL})
        return log.decode(errors="replace")

    async def _clue(self, stack: Stack, only_engine: bool) -> Clue | None:
        pod, engine = stack.exporter, stack.hostengine
        holder = pod if stack.topology is Topology.EMBEDDED else engine
        clue = dcgm_log.engine_clue(await self.log_tail(holder), holder.title) if holder else None
        if clue or only_engine or not pod or pod is holder:
            return clue
        same_engine = bool(engine and engine.since and pod.since and engine.since <= pod.since)
        return dcgm_log.exporter_clue(await self.log_tail(pod), pod.title, same_engine)

    async def _scrape_by_proxy(self, stack: Stack, url: str) -> Page | Failure:
        if not stack.exporter and not stack.has_aks_exporter:
            return _GONE
        base = _proxy_path(stack, url)
        permission = Permission("get", "pods/proxy" if stack.exporter else "nodes/proxy")
        try:
            reply = await self.api.send(f"{base}/metrics")
            if reply.status == 400 and _WANTS_TLS in reply.body:
                base = base.replace("/http:", "/https:")
                reply = await self.api.send(f"{base}/metrics")
            return self._result_of(reply, permission)
        except RequestError as error:
            if error.fault in (Fault.CUT_OFF, Fault.TOO_LARGE):
                return exporter.failure_of(error)
            if error.fault is not Fault.STALLED:
                return _no_access(self.api.unreachable(error, permission))
            # A blocked port stalls the proxy too. A hung exporter still answers on /health.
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


def _proxy_path(stack: Stack, url: str) -> str:
    if stack.exporter:
        return _pod_proxy_path(stack.exporter, url)
    parts = urlsplit(url)
    return f"/api/v1/nodes/{parts.scheme}:{stack.node.name}:{parts.port}/proxy"


def _pod_proxy_path(pod: PodFacts, url: str) -> str:
    parts = urlsplit(url)
    # A web config is for TLS or for a password, and the proxy passes no password on.
    scheme = pod.spec.scheme or ("https" if pod.spec.has_web_config else parts.scheme)
    return f"/api/v1/namespaces/{pod.namespace}/pods/{scheme}:{pod.name}:{parts.port}/proxy"


def _no_access(error: ApiError) -> Failure:
    return Failure(Code.NO_ACCESS, error.finding.evidence, error.finding.remedy)
