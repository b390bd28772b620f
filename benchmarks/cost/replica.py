"""Replicas that answer at once, and take OTLP exports: `python -m benchmarks.cost.replica PORT...`."""

import asyncio
import sys

import httptools
import uvloop

from benchmarks.size import sized

EVENTS, EVENT_GAP_S, SLOW_GAP_S = sized(100, 10), 0.02, 2
CHOICE = b'{"id":"c","object":"chat.completion%b","created":0,"model":"m","choices":[{"index":0,%b}]%b}'
USAGE = b',"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}'
MESSAGE = b'"message":{"role":"assistant","content":"ok"},"logprobs":null,"finish_reason":"stop"'
DELTA = b'"delta":{"content":"%b"},"logprobs":null,"finish_reason":%b'
WORDS = (b" the", b" model", b" answers", b",", b" na\xc3\xafvely", b".\\n")
TEXT_EVENTS = [b"data: %b\n\n" % (CHOICE % (b".chunk", DELTA % (word, b"null"), b"")) for word in WORDS]
MODELS = (
    b'{"object":"list","data":[{"id":"m","object":"model","owned_by":"vllm"}],'
    b'"model_path":"m","served_model_name":"m","is_generation":true}'
)
NO_ROUTE = b'HTTP/1.1 404 Not Found\r\ncontent-length: 22\r\n\r\n{"detail":"Not Found"}'


def usage(body, output_tokens):
    prompt_tokens = len(body) // 4
    return USAGE % (prompt_tokens, output_tokens, prompt_tokens + output_tokens)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class InstantReplica(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser, self.body = transport, httptools.HttpRequestParser(self), []

    def data_received(self, data):
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:  # a router that tries HTTP/2 first
            self.transport.close()

    def on_url(self, url):
        self.url = url

    def on_body(self, data):
        self.body.append(data)

    def on_message_complete(self):
        body, self.body = b"".join(self.body), []
        if self.url.endswith(b"/v1/messages"):  # so that capq translates
            self.transport.write(NO_ROUTE)
        elif b'"stream":true' in body:
            self.begin(b"text/event-stream", b"transfer-encoding: chunked")
            self.gap_s = SLOW_GAP_S if b'"slow":true' in body else EVENT_GAP_S
            self.usage = usage(body, EVENTS)
            self.stream(EVENTS)
        else:
            answer = CHOICE % (b"", MESSAGE, usage(body, 1)) if body else MODELS
            self.begin(b"application/json", b"content-length: %d" % len(answer), answer)

    def begin(self, kind, framing, body=b""):
        head = b"HTTP/1.1 200 OK\r\ndate: Thu, 01 Jan 2026 00:00:00 GMT\r\nserver: uvicorn\r\n"
        self.transport.write(b"%bcontent-type: %b\r\n%b\r\n\r\n%b" % (head, kind, framing, body))

    def stream(self, left):
        if self.transport.is_closing():
            return
        if left:
            self.transport.write(chunk(TEXT_EVENTS[left % len(TEXT_EVENTS)]))
            asyncio.get_running_loop().call_later(self.gap_s, self.stream, left - 1)
        else:
            last = CHOICE % (b".chunk", DELTA % (b"", b'"length"'), self.usage)
            self.transport.write(chunk(b"data: %b\n\ndata: [DONE]\n\n" % last) + chunk(b""))


async def serve(ports):
    for port in ports:
        await asyncio.get_running_loop().create_server(InstantReplica, "127.0.0.1", port, backlog=4096)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(map(int, sys.argv[1:])))
