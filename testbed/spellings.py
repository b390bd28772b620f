"""The ways in which a request's body can be spelled."""

import gzip
import json
import zlib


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
