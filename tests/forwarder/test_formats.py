"""The event splitter and the allow-list, without a socket."""

import pytest

from capq.apis.events import SseSplitter
from capq.forwarder.callbacks import AllowList, Destination

STREAM = (
    b"\xef\xbb\xbfdata: a\r\n\r\n: comment\n\nevent: x\nid: 1\ndata:b\r\ndata:  c\r\rdata\n\n"
    b"data: \xe2\x80\xa8\x0c\n\nretry: 5\n\ndata: last"
)


@pytest.mark.parametrize("size", [1, 2, 3, 7, len(STREAM)])
def test_events_are_the_same_however_the_bytes_are_cut(size):
    splitter = SseSplitter()
    chunks = [part for at in range(0, len(STREAM), size) for part in (STREAM[at : at + size], b"")]
    events = [event for chunk in chunks for event in splitter.feed(chunk, False)] + splitter.feed(b"", True)
    assert events == [(b"", b"a"), (b"x", b"b\n c"), (b"", b""), (b"", b"\xe2\x80\xa8\x0c"), (b"", b"last")]


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("HTTPS://Hooks.Example:8443/x", True),
        ("https://one.example", True),
        ("http://[0:0::1]:9/", True),
        ("http://one.example/", False),
        ("https://hooks.example.other.example/", False),
        ("https://other-hooks.example/", False),
        ("https://other.example/hooks.example", False),
    ],
)
def test_a_host_must_match_in_full(url, is_allowed):
    allowed = AllowList(["hooks.example", "one.example:443", "::1"])
    assert (Destination.parse(url) in allowed) is is_allowed


@pytest.mark.parametrize(
    "host",
    ["hoo\N{KELVIN SIGN}s.example", "hooks%2eexample", "hooks.example:0", "hooks.example:99999", "[:]", ""],
)
def test_odd_spellings_of_a_host_are_refused(host):
    with pytest.raises(ValueError, match=r"expected|':'"):
        Destination.parse(f"https://{host}/")
