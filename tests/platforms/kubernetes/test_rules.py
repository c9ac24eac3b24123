"""Rules on the releases that cannot run here, against a stand-in that knows their types."""

import ast
import asyncio
import json
from functools import cache, partial
from importlib.metadata import files
from urllib.parse import urlsplit

import msgspec
import pytest

from gpuvigil.clients.http import Reply, open_http
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health.node_condition import InfoTaint, NodeCondition
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.findings import Code
from gpuvigil.formats.kubernetes.dra import SliceObject
from gpuvigil.formats.kubernetes.nodes import NodeObject
from gpuvigil.platforms.kubernetes.actions.condition_publisher import (
    MOST_INFORMING,
    ConditionPublisher,
)
from gpuvigil.platforms.kubernetes.actions.device_snapshot import (
    DeviceSnapshot,
    SlicesByNode,
    listed_snapshot,
)
from gpuvigil.platforms.kubernetes.actions.isolator import KubernetesIsolator
from gpuvigil.platforms.kubernetes.actions.rules_api import RulesApi
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError, Permission
from gpuvigil.platforms.kubernetes.client.credentials import Credentials
from gpuvigil.platforms.kubernetes.client.kubeconfig import Kubeconfig, Server, User
from gpuvigil.platforms.kubernetes.discovery.nodes import node_facts
from gpuvigil.platforms.kubernetes.discovery.slices import slice_facts
from tests.support.kubernetes import dra, manifests
from tests.support.servers import response

FAULT = Fault("f", Code.XID, "XID 79", 0, "a-0", xid=79)
GATE = 'kubernetes_feature_enabled{{name="{}",stage="BETA"}} {}\n'
GATES_ON = GATE.format("DRADeviceTaintRules", 1) + GATE.format("DRADeviceTaints", 1)


@cache
def published_types(version):
    """Each type's fields, from models that are generated from Kubernetes's published OpenAPI."""
    file = next(it for it in files("lightkube-models") if it.name == f"resource_{version}.py")
    classes = (it for it in ast.parse(file.read_text()).body if isinstance(it, ast.ClassDef))
    return {
        it.name: {
            field.target.id: field.annotation.value
            for field in it.body
            if isinstance(field, ast.AnnAssign)
        }
        for it in classes
    }


def validate(value, name, types):
    assert {field for field, kind in types[name].items() if "Optional" not in kind} <= value.keys()
    for field, inner in value.items():
        kind = types[name][field].removeprefix("Optional[").removesuffix("]")
        if kind in types:
            validate(inner, kind, types)
        else:
            assert isinstance(inner, str if kind == "str" else dict)


class StandIn:
    """An API server, in the place of the HTTP client."""

    timeout = 10

    def __init__(self, version="v1", metrics=GATES_ON, nodes=("a",), mig=None):
        self.version, self.metrics, self.writes, self.rules = version, metrics, [], {}
        self.nodes = [manifests.node(name) for name in nodes]
        self.slices = [
            manifests.resource_slice(name, dra.devices_of([f"{name}-0", f"{name}-1"], mig))
            for name in nodes
        ]
        for number, each in enumerate(self.slices):
            each["metadata"]["uid"] = str(number)
        api = Api(
            self, "http://127.0.0.1", Credentials(Kubeconfig(Server("http://127.0.0.1"), User()))
        )
        rules = RulesApi(api)
        look = partial(listed_snapshot, api, rules)
        self.isolator, self.publisher = (
            KubernetesIsolator(api, rules, look),
            ConditionPublisher(api, rules, look),
        )
        self.persons_marker = KubernetesIsolator(api, rules, look, removes_only=True)

    def reconcile(self, *faults):
        async def run():
            await self.isolator.isolation_state()
            return [change async for change in self.isolator.reconcile("a", faults)]

        return asyncio.run(run())

    def hint(self, **hints):
        node_conditions = {
            name: it and NodeCondition(True, "", "", tuple(it)) for name, it in hints.items()
        }
        asyncio.run(self.publisher.publish(node_conditions))
        return sorted(
            (it["spec"]["deviceSelector"]["device"], *it["spec"]["taint"].values())
            for it in self.rules.values()
        )

    async def request(self, url, _access, method, payload, _patience):
        parts = urlsplit(url)
        last, body = parts.path.rpartition("/")[2], payload and json.loads(payload.data)
        if method == "GET":
            return self._get(last)
        if "devicetaintrules" in parts.path:
            self.writes.append(method)
            assert parts.path.startswith(f"/apis/resource.k8s.io/{self.version}/")
        if method == "POST":
            assert parts.query == "fieldValidation=Strict"
            assert body["apiVersion"] == f"resource.k8s.io/{self.version}"
            validate(body, "DeviceTaintRule", published_types(self.version))
            name = body["metadata"]["uid"] = body["metadata"]["name"]
            self.rules[name] = body
        elif method == "DELETE":
            del self.rules[last]
        return Reply(200, {}, b"{}")

    async def follow(self, _url, _access, _seconds, on_line):
        if not isinstance(self.metrics, str):
            return Reply(self.metrics or 403, {}, b"")
        for line in self.metrics.encode().splitlines():
            on_line(line)
        return Reply(200, {}, b"")

    def _get(self, what):
        lists = {
            "nodes": self.nodes,
            "resourceslices": self.slices,
            "devicetaintrules": [*self.rules.values()],
        }
        answer = {
            "versions": [{"version": it} for it in ("v1", "v1beta2", "v1alpha3")],
            "resources": [{"name": "devicetaintrules"}] * (what == self.version),
            "metadata": {},
            "items": lists.get(what),
        }
        return Reply(200, {}, json.dumps(answer).encode())


@pytest.mark.parametrize("version", ["v1alpha3", "v1beta2", "v1"])
def test_a_rule_fits_the_published_types_and_names_one_device(version):
    cluster = StandIn(version)
    assert [it.action for it in cluster.reconcile(FAULT)] == ["taint"]
    (rule,) = cluster.rules.values()
    assert rule["spec"] == {
        "deviceSelector": {"driver": "gpu.nvidia.com", "pool": "a", "device": "gpu-1"},
        "taint": {"key": "gpu.nvidia.com/xid", "value": "79", "effect": "NoSchedule"},
    }
    assert json.loads(rule["metadata"]["annotations"]["gpuvigil/mark"]) == {
        "version": 1,
        "name": rule["metadata"]["name"],
        "node": "a",
        "machine": "a",
        "faults": [
            {"id": "f", "code": "xid", "detail": "XID 79", "time": 0, "gpu": "a-0", "xid": 79}
        ],
    }
    assert len(cluster.hint(a=[InfoTaint("a-1")])) == 2
    assert (cluster.reconcile(FAULT), [it.action for it in cluster.reconcile()]) == (
        [],
        ["untaint"],
    )


@pytest.mark.parametrize(
    ("version", "metrics", "why"),
    [
        (None, GATES_ON, "does not serve"),
        ("v1alpha3", GATE.format("DRADeviceTaints", 0), "DRADeviceTaints is off"),
        ("v1beta2", GATES_ON.replace("1", "0", 1), "DRADeviceTaintRules is off"),
        ("v1beta2", None, "/metrics"),
        ("v1", None, "tainted"),
    ],
)
def test_where_rules_would_be_ignored_the_node_is_cordoned(version, metrics, why):
    (change,) = StandIn(version, metrics).reconcile(FAULT)
    assert (change.action, why in change.detail) == ("taint" if version == "v1" else "cordon", True)


def test_the_gates_are_found_in_metrics_of_any_size(serve):
    def answer(request, _):
        path = request.split()[1].rpartition("/")[2]
        metrics = b'apiserver_bucket{le="1"} 1\n' * 1_500_000 + GATES_ON.encode()
        return response(metrics if path == "metrics" else StandIn("v1beta2")._get(path).body)

    async def flaw(url):
        async with open_http(60) as http:
            rules = RulesApi(Api(http, url, Credentials(Kubeconfig(Server(url), User()))))
            return await rules.locate() and rules.flaw

    assert asyncio.run(flaw(f"http://{serve(answer).target}")) is None


def test_metrics_that_keep_failing_lead_to_a_cordon():
    cluster = StandIn("v1beta2", 504)
    for _ in range(2):
        with pytest.raises(PlatformError, match="HTTP 504"):
            cluster.reconcile(FAULT)
    assert [it.action for it in cluster.reconcile(FAULT)] == ["cordon"]


def test_a_person_lifts_one_rule_and_never_chooses_the_fallback():
    cluster, other = StandIn("v1beta2"), Fault("g", Code.GPU_LOST, "lost", 0, "a-1")
    cluster.reconcile(FAULT, other)
    cluster.metrics, cluster.isolator = None, cluster.persons_marker
    assert [(it.action, it.fault) for it in cluster.reconcile(other)] == [("untaint", FAULT)]


def test_rules_that_cannot_be_listed_just_now_are_no_reason_to_cordon():
    nodes = [node_facts(msgspec.convert({"metadata": {"name": "a"}}, NodeObject))]
    slices = [slice_facts(msgspec.convert(it, SliceObject)) for it in StandIn().slices]

    async def look():
        return DeviceSnapshot(
            nodes,
            SlicesByNode(slices),
            ApiError(503, "it is starting", Permission("list", "rules")),
        )

    cluster = StandIn()
    cluster.isolator = KubernetesIsolator(None, None, look)
    with pytest.raises(PlatformError, match="it is starting"):
        cluster.reconcile(FAULT)


def test_a_copy_of_our_rule_is_not_ours_and_a_hung_driver_covers_every_device():
    cluster = StandIn()
    assert len(cluster.reconcile(Fault("f", Code.DRIVER_HUNG, "stuck", 0))) == 2
    ours = next(iter(cluster.rules.values()))
    cluster.rules["copy"] = ours | {"metadata": ours["metadata"] | {"name": "copy", "uid": "copy"}}
    cluster.reconcile()
    assert [*cluster.rules] == ["copy"]


def test_informing_taints_stay_in_their_instance_are_not_rewritten_and_expire():
    cluster, first = StandIn(mig={0: ["MIG-x", "MIG-y"]}), InfoTaint("a-0", 43, ("MIG-y",))
    taints = [
        ("gpu-0", "gpu.nvidia.com/unmonitored", "None"),
        ("gpu-1-mig-1g10gb-19-1", "gpu.nvidia.com/xid", "None", "43"),
    ]
    assert cluster.hint(a=[first, InfoTaint("a-1")]) == taints
    assert cluster.hint(a=[first, InfoTaint("a-0", 13, ("MIG-y",)), InfoTaint("a-1")]) == taints
    assert cluster.hint(a=None) == taints
    assert cluster.writes == ["POST", "POST"]
    assert cluster.hint() == taints
    assert cluster.hint(a=[InfoTaint("another", 13)]) == []


def test_informing_taints_are_capped_and_an_xid_comes_first():
    names = [f"n{number}" for number in range(MOST_INFORMING)]
    cluster, unheard = StandIn(nodes=names), {name: [InfoTaint(None)] for name in names}
    assert len(cluster.hint(**unheard)) == MOST_INFORMING
    later = cluster.hint(**unheard | {"n99": [InfoTaint("n99-0", 31)]})
    assert (len(later), later[-1][-1]) == (MOST_INFORMING, "31")
    assert cluster.writes[MOST_INFORMING:] == ["DELETE", "POST"]


def test_slices_are_sorted_again_only_after_a_change():
    def listed(*nodes):
        return [slice_facts(msgspec.convert(it, SliceObject)) for it in StandIn(nodes=nodes).slices]

    first = SlicesByNode(listed("a", "b"))
    assert first.updated(listed("a", "b")) is first
    second = first.updated(listed("a", "c"))
    assert [len(second.of(it)) for it in "abc"] == [1, 0, 1]
