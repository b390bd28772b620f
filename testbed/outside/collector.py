"""An OTLP receiver, over HTTP and gRPC, that keeps the spans it gets."""

import contextlib

import grpc
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

from testbed.waiting import eventually


class Collector:
    def __init__(self):
        self.exports = []
        self.status = 200
        self.urls = {}  # by the value of OTEL_EXPORTER_OTLP_PROTOCOL

    async def Export(self, request, context):
        self.exports.append(request)
        return otlp.ExportTraceServiceResponse()

    async def post(self, request):
        self.exports.append(otlp.ExportTraceServiceRequest.FromString(await request.read()))
        return web.Response(status=self.status, content_type="application/x-protobuf")

    @property
    def resources(self):
        return [each for export in self.exports for each in export.resource_spans]

    def spans(self, trace_id):
        spans = (span for each in self.resources for scope in each.scope_spans for span in scope.spans)
        return sorted(
            (s for s in spans if s.trace_id.hex() == trace_id), key=lambda s: s.start_time_unix_nano
        )

    async def trace(self, trace_id):
        """Waits for a request's own span, and returns the spans of its trace in the order of their start."""
        await eventually(lambda: any(span.kind == span.SPAN_KIND_SERVER for span in self.spans(trace_id)))
        return self.spans(trace_id)


def attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


@contextlib.asynccontextmanager
async def collecting():
    collector, app, server = Collector(), web.Application(), grpc.aio.server()
    app.router.add_post("/v1/traces", collector.post)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    add_TraceServiceServicer_to_server(collector, server)
    ports = {"http/protobuf": runner.addresses[0][1], "grpc": server.add_insecure_port("127.0.0.1:0")}
    collector.urls = {protocol: f"http://127.0.0.1:{port}" for protocol, port in ports.items()}
    await server.start()
    try:
        yield collector
    finally:
        await server.stop(None)
        await runner.cleanup()
