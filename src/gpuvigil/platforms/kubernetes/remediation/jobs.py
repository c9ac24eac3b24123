"""Runs a reboot or a test as a Job on the node. The chart's PodTemplates say what the Job runs."""

from typing import Any

from msgspec import Struct, field

from gpuvigil.core.model.remediation import Remediation
from gpuvigil.core.remediation.machine import SUCCEEDED, Progress, failed, running
from gpuvigil.formats.kubernetes.meta import Condition
from gpuvigil.platforms.kubernetes.client.api import OURS, Api, ApiError, Permission

REBOOT, TEST = "reboot", "test"
_BOOT = "gpuvigil/boot"
_SETTINGS: dict[str, dict[str, object]] = {
    # A pod that cannot start soon must not reboot the node at some later time.
    REBOOT: {"backoffLimit": 0, "activeDeadlineSeconds": 600},
    # Exit code 3 means that it could not test yet, as while the fabric starts.
    TEST: {
        "backoffLimit": 7,
        "activeDeadlineSeconds": 1800,
        "podFailurePolicy": {
            "rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}}]
        },
    },
}
_KEPT = 86400
_TEMPLATE_LASTS = 10.0


class _JobStatus(Struct):
    conditions: tuple[Condition, ...] = ()


class _Job(Struct):
    status: _JobStatus = field(default_factory=_JobStatus)


class Jobs:
    """A Job's name comes from its remediation, so it is created once. Methods raise ApiError."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api, self._namespace = api, namespace
        self._path = f"/apis/batch/v1/namespaces/{namespace}/jobs"
        self._templates: dict[str, tuple[dict[str, Any], float]] = {}

    async def template(self, kind: str) -> dict[str, Any] | None:
        now = self._api.now()
        if kind not in self._templates or now - self._templates[kind][1] > _TEMPLATE_LASTS:
            path = f"/api/v1/namespaces/{self._namespace}/podtemplates/gpuvigil-{kind}"
            if not (
                found := await self._get(path, Permission("get", "podtemplates"), dict[str, Any])
            ):
                return None
            self._templates[kind] = found["template"], now
        return self._templates[kind][0]

    async def run(self, kind: str, it: Remediation) -> Progress:
        name = _name(kind, it)
        if (state := await self._state(name)) is None:
            if not (template := await self.template(kind)):
                return running("template", f"the PodTemplate gpuvigil-{kind} is missing")
            await self._create(kind, it, template)
        if state == "Failed":
            logs = f"kubectl -n {self._namespace} logs job/{name}"
            return failed(f"the {kind} Job has failed. See `{logs}`")
        return SUCCEEDED if state == "Complete" else running(kind, f"the Job {name} has not ended")

    async def exists(self, kind: str, it: Remediation) -> bool:
        return await self._state(_name(kind, it)) is not None

    async def withdraw(self, kind: str, it: Remediation) -> None:
        """A Job that has ended stays for a day, for its log."""
        if await self._state(name := _name(kind, it)) == "":
            options = {"propagationPolicy": "Background"}
            await self._api.write("DELETE", f"{self._path}/{name}", "jobs", options, "batch")

    async def _state(self, name: str) -> str | None:
        """Return Complete, Failed, "" while it runs, or None if there is no such Job."""
        job = await self._get(f"{self._path}/{name}", Permission("get", "jobs", "batch"), _Job)
        if not job:
            return None
        true = (it.type for it in job.status.conditions if it.status == "True")
        return next((it for it in true if it in ("Complete", "Failed")), "")

    async def _create(self, kind: str, it: Remediation, template: dict[str, Any]) -> None:
        labels = template.get("metadata", {}).get("labels", {})
        pod = {
            "metadata": {"labels": labels, "annotations": {_BOOT: it.boot}},
            "spec": template["spec"] | {"nodeName": it.node},
        }
        job = {
            "metadata": {"name": _name(kind, it), "labels": labels | OURS},
            "spec": {"template": pod, "ttlSecondsAfterFinished": _KEPT, **_SETTINGS[kind]},
        }
        try:
            await self._api.write("POST", self._path, "jobs", job, "batch")
        except ApiError as error:
            if error.status != 409:
                raise

    async def _get(self, path: str, permission: Permission, shape: Any) -> Any:
        try:
            return await self._api.get(path, permission, shape)
        except ApiError as error:
            if error.status != 404:
                raise
            return None


def _name(kind: str, it: Remediation) -> str:
    # A node can be tested twice: before and after a reboot.
    return f"gpuvigil-{kind}-{it.id}-{int(it.since) % 100_000}"
