"""The tests' kubelet, for hundreds of pods and an API server that comes and goes."""

import asyncio
import time

from aiohttp import web

from soak.api import follow, insist
from tests.support.kubernetes.kubelet import Kubelet, role_of
from tests.support.kubernetes.manifests import NAMESPACE

TIME_TO_STOP = 1.5
_JOBS = ("reboot", "test")


class FleetKubelet(Kubelet):
    """It watches pods instead of listing them, and reports their changes to `Truth`."""

    def __init__(self, plane, truth):
        super().__init__(plane)
        self._truth = truth
        self._jobs = set()
        self._waiting = {}
        """By UID, the pods that are to start or stop, and from when."""

    async def _stop(self):
        """Also stop what `run` has left, such as a dead watch's long polls."""
        await self._cancel_other_tasks()
        await super()._stop()

    async def _serve_log(self, request):
        name = request.path.split("/")[3]
        if all(pod["metadata"]["name"] != name for pod, _ in self._running.values()):
            return web.Response(status=404)
        return await super()._serve_log(request)

    async def _api(self, *args):
        return await insist(self.plane, *args)

    async def _sync_for_ever(self):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(follow(self.plane, "/api/v1/pods", self._note))
            while True:
                for pod, due in list(self._waiting.values()):
                    if due <= self._loop.time():
                        await self._sync(pod)
                await asyncio.sleep(0.1)

    def _note(self, before, after):
        pod = after or before
        meta, node = pod["metadata"], pod["spec"].get("nodeName")
        is_operand, remediations = meta["namespace"] == NAMESPACE, self._truth.remediations
        if (app := _app(pod)) in _JOBS:
            return None if before else self._note_job(pod)
        if app == "work" and not after:
            remediations.note_empty(node, time.monotonic())
        if _is_leaving(after) and not (before and _is_leaving(before)):
            if app == "work":
                remediations.note_eviction(node, time.monotonic())
            else:
                role = role_of(pod) if is_operand else "agent"
                self._truth.note_deletion(node, role, meta["name"])
            self._waiting[meta["uid"]] = pod, self._loop.time() + TIME_TO_STOP
        elif not _is_leaving(after) and is_operand and "podIP" not in pod["status"]:
            self._waiting[meta["uid"]] = pod, 0
        if not after or (not _is_leaving(after) and "podIP" in pod["status"]):
            self._waiting.pop(meta["uid"], None)
        return None

    def _note_job(self, pod):
        node, remediations = pod["spec"]["nodeName"], self._truth.remediations
        self._waiting[pod["metadata"]["uid"]] = pod, 0
        # After a restart of the API server, a Job can get a second pod. Both name the same boot.
        if (job := pod["metadata"]["ownerReferences"][0]["uid"]) in self._jobs:
            return
        self._jobs.add(job)
        if _app(pod) == "reboot":
            remediations.note_reboot(node, time.monotonic())
        else:
            remediations.note_test(node)

    async def _sync(self, pod):
        """A Job's pod succeeds at once. The trial decides how long a reboot takes."""
        if _app(pod) not in _JOBS:
            return await super()._sync(pod)
        meta = pod["metadata"]
        del self._waiting[meta["uid"]]
        path = f"/api/v1/namespaces/{meta['namespace']}/pods/{meta['name']}/status"
        return await self._api("PATCH", path, {"status": {"phase": "Succeeded"}})

    async def _run(self, pod, host, ip, servers):
        await super()._run(pod, host, ip, servers)
        if role_of(pod) == "exporter":
            self._truth.note_new_exporter(host.name, host.exporter.gpus == host.gpus)


def _app(pod):
    return pod["metadata"]["labels"].get("app")


def _is_leaving(pod):
    return not pod or "deletionTimestamp" in pod["metadata"]
