"""A stand-in kubelet that also runs init containers and liveness probes, as local processes."""

import asyncio
import os
import sys
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from subprocess import PIPE, STDOUT

from gpuvigil.node.driver import LIBRARY
from tests.support.command import GPUVIGIL
from tests.support.kubernetes.images import as_the_kubelet_expands, image_with
from tests.support.kubernetes.kubelet import Kubelet, role_of
from tests.support.kubernetes.operands import NRI, READY_FILE
from tests.support.nvml.machine import LIBRARIES, Machine

SPEED = 60
"""A probe's delay and period pass this much faster. Its timeout does not."""

_DCGMI = f"""#!{sys.executable}
import asyncio, sys
from gpuvigil.clients.hostengine import ask_hostengine

host, port = sys.argv[sys.argv.index("--host") + 1].split(":")
gpus = asyncio.run(ask_hostengine(host, int(port), 60)).gpus
if gpus is None:
    print("Error: unable to establish a connection to the specified host:", host)
    sys.exit(235)
print(gpus, "GPUs found.")
"""


class RunningKubelet(Kubelet):
    def __init__(self, plane, folder):
        super().__init__(plane)
        self.machines = {}
        self.logs = defaultdict(str)
        """By role and container."""
        self.exits = defaultdict(list)
        """By role and container, which is `probe` for the liveness probe."""
        self.restarts = []
        """The role of each container that was restarted for its probe, in order."""
        self._folder = folder
        self._images = {
            "hostengine": image_with(folder / "dcgm-image", dcgmi=_DCGMI),
            "exporter": image_with(folder / "exporter-image"),
        }
        # An empty file keeps the loader from a real library on this machine.
        self._no_library = image_with(folder / "no-library", **{LIBRARY: ""})["PATH"]
        self._initialisations = {}
        self._containers = {}

    def add_node(self, name, **fields):
        """Add a node whose driver is down, but whose ready file still exists."""
        machine = self.machines[name] = Machine(self._folder / name, name, loaded=False)
        ready = machine.root / READY_FILE.lstrip("/")
        ready.parent.mkdir(parents=True)
        ready.touch()
        host = super().add_node(name, **fields)
        host.driver_up = False
        return host

    def set_driver(self, node, is_up):
        machine = self.machines[node]
        self.hosts[node].driver_up = is_up
        machine.load_module() if is_up else machine.unload_module()

    def restart_container(self, node, role):
        """Restart a container in place, so its pod's init containers do not run again."""
        self.run(self._restart(node, role))

    async def _stop(self):
        self._task.cancel()
        for task in self._initialisations.values():
            await _cancel(task)
        await super()._stop()

    def _can_start(self, pod, host):
        uid = pod["metadata"]["uid"]
        if uid not in self._initialisations:
            self._initialisations[uid] = asyncio.create_task(self._initialise(pod))
        return self._initialisations[uid].done() and super()._can_start(pod, host)

    async def _initialise(self, pod):
        machine = self.machines[pod["spec"]["nodeName"]]
        for container in pod["spec"].get("initContainers", ()):
            words = [*container["command"], *container.get("args", ())]
            words = [it.replace(READY_FILE, f"{machine.root}{READY_FILE}") for it in words]
            key = role_of(pod), container["name"]
            backoff = 10
            while await self._execute(key, words, self._created(pod, container)):
                await asyncio.sleep(backoff / SPEED)
                backoff = min(2 * backoff, 300)

    def _created(self, pod, container):
        """Return a container's variables.

        The library is injected only on request, with the driver up.
        """
        node = pod["spec"]["nodeName"]
        machine = self.machines[node]
        variables = {it["name"]: it["value"] for it in container.get("env", ())}
        asks = (
            (pod["spec"].get("runtimeClassName") and "NVIDIA_VISIBLE_DEVICES" in variables)
            or NRI + container["name"] in pod["metadata"].get("annotations", {})
            or container["resources"].get("claims")
        )
        is_served = asks and self.hosts[node].driver_up
        return {
            **variables,
            **machine.env,
            "PATH": f"{Path(GPUVIGIL).parent}:{os.defpath}",
            "GPUVIGIL_GATE_HOST_ROOT": str(machine.root),
            "LD_LIBRARY_PATH": str(machine.root / LIBRARIES if is_served else self._no_library),
        }

    async def _execute(self, key, words, variables):
        process = await asyncio.create_subprocess_exec(
            *as_the_kubelet_expands(words, variables), env=variables, stdout=PIPE, stderr=STDOUT
        )
        try:
            async for line in process.stdout:
                self.logs[key] += line.decode()
            self.exits[key].append(await process.wait())
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
        return process.returncode

    async def _run(self, pod, host, ip, servers):
        container = await servers.enter_async_context(AsyncExitStack())
        self._containers[host.name, role_of(pod)] = pod, ip, container
        await super()._run(pod, host, ip, container)
        if probe := pod["spec"]["containers"][0].get("livenessProbe"):
            task = asyncio.create_task(self._keep_alive(host.name, role_of(pod), ip, probe))
            servers.push_async_callback(_cancel, task)

    async def _restart(self, node, role):
        pod, ip, container = self._containers[node, role]
        await container.aclose()
        await super()._run(pod, self.hosts[node], ip, container)

    async def _keep_alive(self, node, role, ip, probe):
        while True:
            await asyncio.sleep(probe["initialDelaySeconds"] / SPEED)
            failures = 0
            while failures < probe["failureThreshold"]:
                failures = 0 if await self._passes(role, ip, probe) else failures + 1
                await asyncio.sleep(probe["periodSeconds"] / SPEED)
            self.restarts.append(role)
            await self._restart(node, role)

    async def _passes(self, role, ip, probe):
        if "exec" not in probe:
            # The simulated exporter's /health is 200 whenever its port is open, as the real one's.
            port = (probe.get("tcpSocket") or probe["httpGet"])["port"]
            with suppress(OSError):
                (await asyncio.open_connection(ip, port))[1].close()
                self.exits[role, "probe"].append(0)
                return True
            return False
        # These pods share one network, so a pod's own loopback is its address.
        words = [ip if it == "127.0.0.1" else it for it in probe["exec"]["command"]]
        with suppress(TimeoutError):
            async with asyncio.timeout(probe["timeoutSeconds"]):
                return not await self._execute((role, "probe"), words, self._images[role])
        return False


async def _cancel(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
