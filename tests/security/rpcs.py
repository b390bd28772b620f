"""Every RPC of the broker, called with given credentials."""

import asyncio

import grpc

from capq.net.brokers import secret_metadata
from capq.net.tls import TlsFiles
from capq.v1 import broker_pb2, broker_pb2_grpc
from testbed.broker import CLIENT_OPTIONS, request_for
from testbed.waiting import PATIENCE_S

METHODS = [method.name for method in broker_pb2.DESCRIPTOR.services_by_name["BrokerService"].methods]
INSPECTING = [
    *("GetStatus", "WatchStatus", "GetHistory", "Explain", "GetUsage"),
    *("ListWaiters", "ListLeases", "ListRecentRequests", "ListFrontends"),
]
_REFUSALS = ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNAVAILABLE")
_HARMLESS = {"Acquire": {"pool": "missing"}, "SetPool": {"name": "missing", "must_exist": True}}


async def refusals(address, secret=None, **tls):
    """The methods that do not let the caller in, with their codes. No call changes anything."""

    def call_all():
        if tls:
            channel = grpc.secure_channel(
                address, grpc.ssl_channel_credentials(*TlsFiles(**tls).pem()), CLIENT_OPTIONS
            )
        else:
            channel = grpc.insecure_channel(address, CLIENT_OPTIONS)
        with channel:
            stub = broker_pb2_grpc.BrokerServiceStub(channel)
            codes = {method: _call(stub, method, secret) for method in METHODS}
        return {method: code for method, code in codes.items() if code in _REFUSALS}

    return await asyncio.to_thread(call_all)


def everywhere(code, *, but=()):
    return {method: code for method in METHODS if method not in but}


def _call(stub, method, secret):
    options = {"timeout": PATIENCE_S, "metadata": secret_metadata(secret)}
    try:
        if method == "Session":
            list(stub.Session(iter(()), **options))
        elif method == "WatchStatus":
            stream = stub.WatchStatus(broker_pb2.WatchStatusRequest(), **options)
            next(stream)
            stream.cancel()
        else:
            getattr(stub, method)(request_for(method, **_HARMLESS.get(method, {})), **options)
    except grpc.RpcError as error:
        assert "MARKER" not in error.details()
        return error.code().name
    return "OK"
