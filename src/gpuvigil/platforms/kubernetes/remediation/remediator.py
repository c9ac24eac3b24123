"""Drains a cordoned node by eviction, and reboots and tests it with Jobs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Remediator
from gpuvigil.core.model.remediation import Remediation, Step, Wait
from gpuvigil.core.model.restart_targets import SkipReason
from gpuvigil.core.remediation.machine import SUCCEEDED, TAKEN_OVER, Progress, State, running
from gpuvigil.formats.kubernetes.pods import PodObject
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError, Permission
from gpuvigil.platforms.kubernetes.discovery.listing import NODES
from gpuvigil.platforms.kubernetes.discovery.restart_targets import marking_blocker
from gpuvigil.platforms.kubernetes.remediation.eviction import evict
from gpuvigil.platforms.kubernetes.remediation.jobs import REBOOT, TEST, Jobs
from gpuvigil.platforms.kubernetes.remediation.pods import DrainPlan, plan_drain, summed_up


class KubernetesRemediator(Remediator):
    def __init__(self, api: Api, namespace: str, kinds: Collection[str]) -> None:
        """`kinds` are the Jobs that no command of the site replaces."""
        self._api, self._jobs, self._kinds = api, Jobs(api, namespace), kinds

    async def obstacle(self, node: str) -> Wait | None:
        with _explained():
            if not (found := await NODES.list(self._api, node)):
                return Wait("mark", "the cluster does not list it")
            # A node must not be drained for a reboot that cannot be made.
            missing = [it for it in self._kinds if not await self._jobs.template(it)]
        facts = found[0]
        if blocker := marking_blocker(facts):
            what = TAKEN_OVER if blocker.why is SkipReason.HANDS_OFF else "maintenance"
            return Wait(what, blocker.detail)
        if facts.others_hold:
            return Wait("maintenance", f"it has {facts.others_hold}")
        if facts.unschedulable and not facts.cordon_is_ours:
            return Wait(TAKEN_OVER, "someone else has cordoned it")
        if missing:
            return Wait(
                "template",
                f"there is no PodTemplate gpuvigil-{missing[0]}: install the chart with "
                f"remediate.enabled, or give --{missing[0]}-command",
            )
        return None

    async def drain(self, it: Remediation, evicts_jobs: bool) -> Progress:
        with _explained():
            if not any(node.cordon_is_ours for node in await NODES.list(self._api, it.node)):
                return running("mark", "it is not cordoned yet")
            # The API server's cache is cheap to ask. That the node is empty has to be certain.
            cached = {"resourceVersion": "0"} if it.step is Step.DRAINING else {}
            plan = await self._plan(it, evicts_jobs, cached)
            if cached and not (plan.to_evict or plan.waits):
                plan = await self._plan(it, evicts_jobs, {})
            waits = [*plan.waits, *[await evict(self._api, pod) for pod in plan.to_evict]]
        if not waits:
            return SUCCEEDED
        wait = summed_up(waits)
        return running(wait.what, wait.detail)

    async def reboot(self, it: Remediation, is_first: bool) -> Progress:
        """The Job does nothing in another boot. Its pod can fail as the node shuts down."""
        with _explained():
            # If the Job could not be made at once, the node may have got work meanwhile.
            is_late = not (is_first or await self._jobs.exists(REBOOT, it))
            if is_late and (drain := await self.drain(it, evicts_jobs=False)) != SUCCEEDED:
                return drain
            progress = await self._jobs.run(REBOOT, it)
        said = "the boot ID has not changed yet"
        return running("boot", said if progress.state is State.SUCCEEDED else progress.wait.detail)

    async def test(self, it: Remediation) -> Progress:
        with _explained():
            return await self._jobs.run(TEST, it)

    async def cancel(self, it: Remediation) -> None:
        if kind := {Step.REBOOTING: REBOOT, Step.TESTING: TEST}.get(it.step):
            with _explained():
                await self._jobs.withdraw(kind, it)

    async def _plan(self, it: Remediation, evicts_jobs: bool, more: dict[str, str]) -> DrainPlan:
        query = {"fieldSelector": f"spec.nodeName={it.node}", **more}
        pods, _ = await self._api.list(
            "/api/v1/pods", Permission("list", "pods"), PodObject, lambda pod: pod, query
        )
        return plan_drain(pods, it.began or 0, evicts_jobs, self._api.now())


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise PlatformError(error.with_rule) from None
