"""Scripted replicas that capq takes for known engines, and the ways in which a body can be spelled."""

import gzip
import json
import zlib

from testbed.canned import typed
from testbed.replica import MODEL
from testbed.waiting import eventually
from tests.tenants.support import status_of

OWNERS = {"vllm": "vllm", "sglang": "sglang", "ollama": "library", "llama.cpp": "llamacpp"}


async def posing_as(lab, engine, model=MODEL):
    return await lab.replica(models=[{"id": model, "object": "model", "owned_by": OWNERS[engine]}])


async def usage_of(stack, tenant):
    """Its requests, prompt tokens and output tokens."""
    lines = (await status_of(stack, tenant)).usage
    return tuple(sum(getattr(line, name) for line in lines) for name in _COUNTS)


async def until_usage(stack, tenant, *counts):
    __tracebackhide__ = True
    await eventually(lambda: usage_of(stack, tenant), equals=counts)


def response_event(kind, **response):
    return typed(f"response.{kind}", response=response)


def text_of(document):
    return json.dumps(document).encode()


def _with_first(field, document):
    return b"{%b,%b" % (field, text_of(document)[1:])


def _escaped(document):
    fields = (f'"\\u{ord(name[0]):04x}{name[1:]}":{json.dumps(value)}' for name, value in document.items())
    return f"{{{','.join(fields)}}}".encode()


def _in_two_members(document):
    text = text_of(document)
    return gzip.compress(text[:5]) + gzip.compress(text[5:])


_COUNTS = ("requests", "prompt_tokens", "output_tokens")

# Each gives a body that an engine written in Python reads as the document, and its Content-Encoding.
SPELLINGS = {
    "plain": (text_of, None),
    "escaped keys": (_escaped, None),
    "byte-order mark": (lambda document: json.dumps(document).encode("utf-8-sig"), None),
    "UTF-16": (lambda document: json.dumps(document).encode("utf-16"), None),
    "UTF-32": (lambda document: json.dumps(document).encode("utf-32-be"), None),
    "NaN": (lambda document: _with_first(b'"x":NaN', document), None),
    "half an emoji": (lambda document: _with_first(b'"system":"\\ud83d"', document), None),
    "indented NaN": (lambda document: b" \n" * 500 + _with_first(b'"x":NaN', document), None),
    "large": (lambda document: _with_first(b'"x":"%b"' % (b"a" * (3 << 20)), document), None),
    "a million values": (lambda document: _with_first(b'"x":[%b0]' % (b"0," * (1 << 21)), document), None),
    "gzip": (lambda document: gzip.compress(text_of(document)), "gzip"),
    "gzip in two members": (_in_two_members, "GZIP"),
    "deflate": (lambda document: zlib.compress(text_of(document)), "deflate"),
    "bare deflate": (lambda document: zlib.compress(text_of(document), wbits=-15), "deflate"),
}


def spelled(spelling, document, headers=None):
    """The arguments for `Client.post`."""
    encode, encoding = SPELLINGS[spelling]
    more = {"content-encoding": encoding} if encoding else {}
    return {"body": encode(document), "headers": (headers or {}) | more}
