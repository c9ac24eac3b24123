"""The kubelet's pod-resources socket, with messages that protobuf's own runtime encodes."""

import asyncio
import threading
from contextlib import contextmanager

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from grpclib.const import Cardinality, Handler
from grpclib.server import Server

_Field = descriptor_pb2.FieldDescriptorProto
# As in k8s.io/kubelet's podresources/v1/api.proto. A list is a repeated field.
_MESSAGES = {
    "Request": {},
    "Response": {1: ("pod_resources", ["Pod"])},
    "Pod": {
        1: ("name", str),
        2: ("namespace", str),
        3: ("containers", ["Container"]),
        4: ("cpu_ids", [int]),
    },
    "Container": {
        1: ("name", str),
        2: ("devices", ["Devices"]),
        3: ("cpu_ids", [int]),
        5: ("dynamic_resources", ["Dynamic"]),
    },
    "Devices": {1: ("resource_name", str), 2: ("device_ids", [str])},
    "Dynamic": {
        2: ("claim_name", str),
        3: ("claim_namespace", str),
        4: ("claim_resources", ["Claimed"]),
    },
    "Claimed": {2: ("driver_name", str), 3: ("pool_name", str), 4: ("device_name", str)},
}


def _classes():
    file = descriptor_pb2.FileDescriptorProto(name="api.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in fields.items():
            label = _Field.LABEL_REPEATED if isinstance(kind, list) else _Field.LABEL_OPTIONAL
            kind = kind[0] if isinstance(kind, list) else kind
            scalar = {str: _Field.TYPE_STRING, int: _Field.TYPE_INT64}.get(kind)
            typed = {"type": scalar} if scalar else {"type_name": kind}
            message.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [
        message_factory.GetMessageClass(pool.FindMessageTypeByName(it))
        for it in ("Request", "Response")
    ]


Request, Response = _classes()


def pod(name, *ids, resource="nvidia.com/gpu", claimed=None):
    container = {
        "name": "main",
        "cpu_ids": [300, 301],
        "devices": [{"resource_name": resource, "device_ids": ids}],
    }
    if claimed:
        device = {"driver_name": "gpu.nvidia.com", "pool_name": "node-a", "device_name": claimed}
        claim = {"claim_name": f"{name}-gpu", "claim_namespace": "ml", "claim_resources": [device]}
        container["dynamic_resources"] = [claim]
    return {"name": name, "namespace": "ml", "containers": [container]}


def response(pods):
    return json_format.ParseDict({"pod_resources": pods}, Response())


class PodResources:
    def __init__(self, pods):
        self.pods, self.hangs, self.hanging = pods, False, threading.Event()

    def __mapping__(self):
        return {
            "/v1.PodResourcesLister/List": Handler(
                self._list, Cardinality.UNARY_UNARY, Request, Response
            )
        }

    async def _list(self, stream):
        await stream.recv_message()
        if self.hangs:
            self.hanging.set()
            await asyncio.Event().wait()
        await stream.send_message(response(self.pods))


@contextmanager
def pod_resources(path, pods):
    service, started, stopping = PodResources(pods), threading.Event(), threading.Event()

    async def serve():
        server = Server([service])
        await server.start(path=path)
        started.set()
        await asyncio.to_thread(stopping.wait)
        server.close()
        await server.wait_closed()

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    assert started.wait(30)
    try:
        yield service
    finally:
        stopping.set()
        thread.join(30)
