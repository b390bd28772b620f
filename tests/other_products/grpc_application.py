"""A grpcio server with a method of each shape. Messages are bytes, so it needs no schema."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from testbed.sockets import ReservedPort

RAY_HEALTHZ = "/ray.serve.RayServeAPIService/Healthz"
LIST_APPLICATIONS = "/ray.serve.RayServeAPIService/ListApplications"
OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
PIECE = bytes(range(256)) * 256


@dataclasses.dataclass
class Arrival:
    metadata: dict
    remaining_s: float
    is_over: bool = False
    pieces_sent: int = 0


class Application:
    def __init__(self, *, has_standard_check=False):
        self._port = ReservedPort()
        self.port = self._port.number
        self.url = f"http://{self._port.address}"
        self.arrivals = []
        self.is_healthy = True
        self.standard_check = health.HealthServicer()
        self._threads = ThreadPoolExecutor(16)
        self._server = grpc.server(self._threads, self._handlers(), options=OPTIONS)
        if has_standard_check:
            health_pb2_grpc.add_HealthServicer_to_server(self.standard_check, self._server)
        self._server.add_insecure_port(self._port.address)
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    def close(self):
        self.stop()
        self._threads.shutdown()
        self._port.close()

    def _handlers(self):
        unary = grpc.unary_unary_rpc_method_handler
        own = {
            "Echo": unary(self._echo),
            "Fail": unary(self._fail),
            "Hang": unary(self._hang),
            "Download": grpc.unary_stream_rpc_method_handler(self._download),
            "Upload": grpc.stream_unary_rpc_method_handler(self._upload),
            "Talk": grpc.stream_stream_rpc_method_handler(self._talk),
        }
        rays = {"Healthz": unary(self._healthz), "ListApplications": unary(self._echo)}
        return [
            grpc.method_handlers_generic_handler("test.App", own),
            grpc.method_handlers_generic_handler("ray.serve.RayServeAPIService", rays),
        ]

    def _record(self, context):
        arrival = Arrival(dict(context.invocation_metadata()), context.time_remaining())
        self.arrivals.append(arrival)
        if not context.add_callback(lambda: setattr(arrival, "is_over", True)):
            arrival.is_over = True
        return arrival

    def _echo(self, request, context):
        self._record(context)
        context.send_initial_metadata([("opening", "hello")])
        context.set_trailing_metadata([("closing", "goodbye"), ("closing-bin", b"\x00\xff")])
        return request

    def _fail(self, request, context):
        self._record(context)
        context.set_trailing_metadata([("closing", "sorry")])
        context.abort(grpc.StatusCode[request.decode()], "it did not wörk")

    def _hang(self, request, context):
        self._record(context)
        over = threading.Event()
        if context.add_callback(over.set):
            over.wait()
        return request

    def _download(self, request, context):
        arrival = self._record(context)
        for _ in range(int(request)):
            arrival.pieces_sent += 1
            yield PIECE

    def _upload(self, requests, context):
        self._record(context)
        return b"".join(requests)

    def _talk(self, requests, context):
        self._record(context)
        for request in requests:
            if request == b"fail":
                context.abort(grpc.StatusCode.DATA_LOSS, "as asked")
            yield request.upper()

    def _healthz(self, request, context):
        if not self.is_healthy:
            context.abort(grpc.StatusCode.UNAVAILABLE, "not ready")
        return b""
