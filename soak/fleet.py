"""The soak's nodes, and the marks on them. Every other node hands out its GPUs by DRA."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.checks.signals import PORT_RATE, PORT_UP
from gpuvigil.sim.agent import SimAgent
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.host import SimHost
from soak.api import follow
from soak.truth import CORDON
from tests.support.kubernetes import dra, manifests

GPUS = 4
WORK_PODS = "/api/v1/namespaces/default/pods"


class Agent(SimAgent):
    """Its checks have their default times, and a clock on which each sample takes 30 s."""

    def __init__(self, host):
        super().__init__(host, check_times=CheckTimes())
        self.settle()

    def _node_sample(self):
        return replace(super()._node_sample(), time=30.0 * self.sequence)

    def lose_state(self):
        """Make the agent forget its faults, as after a restart without its state folder."""
        self.tracker.faults.clear()
        self.sample()


@dataclass
class Node:
    host: SimHost
    agent: Agent
    devices: list[str] | None
    """Their names in its ResourceSlice, if it has one."""

    def mark_for(self, gpu):
        return f"{self.devices[gpu.index]}:NoSchedule" if self.devices else CORDON


def add_node(kubelet, number):
    name = f"node-{number}"
    by_dra = number % 2
    capacity = {} if by_dra else {"nvidia.com/gpu": str(GPUS)}
    labels = manifests.operator_labels(GPUS)
    host = kubelet.add_node(name, gpus_of(name, GPUS), labels=labels, capacity=capacity)
    # One port has no cable, and one is slower than the others.
    host.add_ports(4)
    host.ports["mlx5_2"][PORT_RATE] = 100
    host.ports["mlx5_3"] |= {PORT_RATE: 0, PORT_UP: 0}
    if not by_dra:
        return Node(host, Agent(host), None)
    devices = dra.devices_of([gpu.uuid for gpu in host.gpus])
    dra.publish(kubelet.plane, name, devices)
    return Node(host, Agent(host), [device["name"] for device in devices])


def work_pod(node):
    """No controller knows its owner's kind, so the soak replaces it."""
    owner = {"apiVersion": "test/v1", "kind": "Work", "name": "x", "uid": "x", "controller": True}
    meta = {"name": f"work-{node}", "labels": {"app": "work"}, "ownerReferences": [owner]}
    spec = {"nodeName": node, "containers": [{"name": "main", "image": "any"}]}
    return {"metadata": meta, "spec": spec}


def add_pods(kubelet, nodes):
    """The agents have to be serving by now."""
    for node in nodes:
        dra.add_agent_pod(kubelet.plane, node.host.name, node.agent.address)
        kubelet.plane.call("POST", WORK_PODS, work_pod(node.host.name))
    for kind in ("reboot", "test"):
        spec = {"restartPolicy": "Never", "containers": [{"name": kind, "image": "any"}]}
        pod = {"metadata": {"labels": {"app": kind}}, "spec": spec}
        template = {"metadata": {"name": f"gpuvigil-{kind}"}, "template": pod}
        kubelet.plane.call("POST", "/api/v1/namespaces/default/podtemplates", template)
    for daemon_set in manifests.operator_daemon_sets():
        kubelet.install([daemon_set])


async def follow_marks(plane, truth):
    def note(marks_of, before, after):
        old, new = (marks_of(it) if it else set() for it in (before, after))
        for node, mark in new - old:
            truth.note_mark(node, mark, time.monotonic())
        for node, mark in old - new:
            truth.note_lift(node, mark, time.monotonic())

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(follow(plane, "/api/v1/nodes", partial(note, _of_node)))
        tasks.create_task(follow(plane, dra.RULES, partial(note, _of_rule)))


def _of_node(node):
    return {(node["metadata"]["name"], CORDON)} if node["spec"].get("unschedulable") else set()


def _of_rule(rule):
    selector, effect = rule["spec"].get("deviceSelector", {}), rule["spec"]["taint"]["effect"]
    return {(selector.get("pool"), f"{selector.get('device')}:{effect}")}
