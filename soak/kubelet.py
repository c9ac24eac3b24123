"""The tests' kubelet, for hundreds of pods and an API server that comes and goes."""

import asyncio

from aiohttp import web

from soak.api import follow, insist
from tests.support.kubernetes.kubelet import Kubelet, role_of
from tests.support.kubernetes.manifests import NAMESPACE

TIME_TO_STOP = 1.5


class FleetKubelet(Kubelet):
    """It watches pods instead of listing them, and reports their changes to `Truth`."""

    def __init__(self, plane, truth):
        super().__init__(plane)
        self._truth = truth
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
        is_operand = meta["namespace"] == NAMESPACE
        if _is_leaving(after) and not (before and _is_leaving(before)):
            self._truth.note_deletion(node, role_of(pod) if is_operand else "agent", meta["name"])
            self._waiting[meta["uid"]] = pod, self._loop.time() + TIME_TO_STOP
        elif not _is_leaving(after) and is_operand and "podIP" not in pod["status"]:
            self._waiting[meta["uid"]] = pod, 0
        if not after or (not _is_leaving(after) and "podIP" in pod["status"]):
            self._waiting.pop(meta["uid"], None)

    async def _run(self, pod, host, ip, servers):
        await super()._run(pod, host, ip, servers)
        if role_of(pod) == "exporter":
            self._truth.note_new_exporter(host.name, host.exporter.gpus == host.gpus)


def _is_leaving(pod):
    return not pod or "deletionTimestamp" in pod["metadata"]
