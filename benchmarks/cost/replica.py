"""Replicas that answer at once, and take OTLP exports: `python -m benchmarks.cost.replica PORT...`."""

import asyncio
import sys

import httptools
import uvloop

EVENTS, EVENT_GAP_S, SLOW_GAP_S = 100, 0.02, 2
CHOICE = b'{"id":"c","object":"chat.completion%b","created":0,"model":"m","choices":[{"index":0,%b}]}'
ANSWER = CHOICE % (b"", b'"message":{"role":"assistant","content":"ok"},"finish_reason":"stop"')
EVENT = b"data: %b\n\n" % (CHOICE % (b".chunk", b'"delta":{"content":" word"},"finish_reason":null'))
MODELS = (
    b'{"object":"list","data":[{"id":"m","object":"model","owned_by":"vllm"}],'
    b'"model_path":"m","served_model_name":"m","is_generation":true}'
)


class InstantReplica(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser, self.body = transport, httptools.HttpRequestParser(self), []

    def data_received(self, data):
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:  # a router that tries HTTP/2 first
            self.transport.close()

    def on_body(self, data):
        self.body.append(data)

    def on_message_complete(self):
        body, self.body = b"".join(self.body), []
        if b'"stream":true' in body:
            self.begin(b"text/event-stream", b"transfer-encoding: chunked")
            self.gap_s = SLOW_GAP_S if b'"slow":true' in body else EVENT_GAP_S
            self.stream(EVENTS)
        else:
            answer = ANSWER if body else MODELS
            self.begin(b"application/json", b"content-length: %d" % len(answer), answer)

    def begin(self, kind, framing, body=b""):
        self.transport.write(b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\n%b\r\n\r\n%b" % (kind, framing, body))

    def stream(self, left):
        if self.transport.is_closing():
            return
        if left:
            self.transport.write(b"%x\r\n%b\r\n" % (len(EVENT), EVENT))
            asyncio.get_running_loop().call_later(self.gap_s, self.stream, left - 1)
        else:
            self.transport.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")


async def serve(ports):
    for port in ports:
        await asyncio.get_running_loop().create_server(InstantReplica, "127.0.0.1", port, backlog=4096)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(map(int, sys.argv[1:])))
