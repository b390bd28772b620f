"""Calls an external scaler as KEDA does. It is built from KEDA's field numbers, without our stubs."""

import asyncio
import socket

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from testbed.waiting import PATIENCE_S

_Field = descriptor_pb2.FieldDescriptorProto
# Each field is its number and its type. A list stands for a repeated one, which is what a map is on the wire.
_MESSAGES = {
    "Entry": {"key": (1, "string"), "value": (2, "string")},
    "Ref": {"name": (1, "string"), "namespace": (2, "string"), "scalerMetadata": (3, ["Entry"])},
    "Active": {"result": (1, "bool")},
    "Spec": {"metricName": (1, "string"), "targetSize": (2, "int64"), "targetSizeFloat": (3, "double")},
    "Specs": {"metricSpecs": (1, ["Spec"])},
    "Question": {"scaledObjectRef": (1, "Ref"), "metricName": (2, "string")},
    "Value": {"metricName": (1, "string"), "metricValue": (2, "int64"), "metricValueFloat": (3, "double")},
    "Values": {"metricValues": (1, ["Value"])},
}
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


def _classes():
    file = descriptor_pb2.FileDescriptorProto(name="keda.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number, label=_Field.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label, (kind,) = _Field.LABEL_REPEATED, kind
            if kind in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _classes()


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port.number)) == 0


class Keda:
    """One trigger, whose `scalerAddress` resolves to these ports. Its calls wait for one to be open."""

    def __init__(self, *ports, **metadata):
        self._channel = grpc.insecure_channel(f"ipv4:{','.join(port.address for port in ports)}", _OPTIONS)
        entries = [{"key": key, "value": value} for key, value in metadata.items()]
        self._ref = _CLASSES["Ref"](name="vllm", namespace="models", scalerMetadata=entries)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._channel.close()

    async def is_active(self):
        return (await self._ask("IsActive", self._ref, "Active")).result

    async def spec(self):
        (spec,) = (await self._ask("GetMetricSpec", self._ref, "Specs")).metricSpecs
        return spec

    async def pods(self):
        """The number that the autoscaler would choose."""
        spec = await self.spec()
        question = _CLASSES["Question"](scaledObjectRef=self._ref, metricName=spec.metricName)
        (value,) = (await self._ask("GetMetrics", question, "Values")).metricValues
        assert (value.metricName, value.metricValue) == (spec.metricName, value.metricValueFloat)
        assert spec.targetSize == spec.targetSizeFloat
        return value.metricValue / spec.targetSize

    def pushes(self):
        """Opens the stream. Returns a function that waits for its next state, or for None at a clean end."""
        stream = self._call(self._channel.unary_stream, "StreamIsActive", self._ref, "Active")

        async def pushed():
            answer = await asyncio.to_thread(next, stream, None)
            return None if answer is None else answer.result

        return pushed

    async def _ask(self, method, request, answer):
        return await asyncio.to_thread(self._call, self._channel.unary_unary, method, request, answer)

    def _call(self, kind, method, request, answer):
        path = f"/externalscaler.ExternalScaler/{method}"
        call = kind(path, type(request).SerializeToString, _CLASSES[answer].FromString)
        return call(request, timeout=PATIENCE_S, wait_for_ready=True)
