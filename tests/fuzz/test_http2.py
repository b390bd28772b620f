"""HTTP/2 from clients and from gRPC replicas, through the whole exchange."""

import hpack
from hyperframe import frame as frames
from hypothesis import given
from hypothesis import strategies as st

from capq.frontend.downstream.http2 import PREFACE
from tests.fuzz.bench import Bench
from tests.fuzz.strategies import cuts, mutated, split

FRAME_HEAD_BYTES = 9
OPENING = PREFACE + frames.SettingsFrame(0).serialize()
PSEUDO = {b":method": b"POST", b":scheme": b"http", b":authority": b"a", b":path": b"/v1/completions"}
NAMES = [
    *PSEUDO,
    *(b"content-length", b"transfer-encoding", b"connection", b"host", b"expect", b"cookie", b"x-request-id"),
    *(b"X-Upper", b"a b", b"a:b", b":other", b""),
]
VALUES = [
    *(b"", b"0", b"2", b"-1", b"9" * 5000, b"chunked", b"100-continue", b"HEAD", b"CONNECT", b"*", b"/a b"),
    *(b"/other", b"http://elsewhere/", b" a ", b"a\r\nb: c", b"a\nb", b"a\0", b"/\xff"),
]

stream_ids = st.sampled_from([1, 1, 3, 5])
endings = st.sampled_from([[], ["END_STREAM"]])
odd_headers = st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from(VALUES)), max_size=2)


def head(stream_id, headers, flags=()):
    """Each block is encoded afresh, so it refers to no earlier one."""
    return frames.HeadersFrame(stream_id, hpack.Encoder().encode(headers), flags=["END_HEADERS", *flags])


def odd_head(stream_id, odd, flags, replaces):
    return head(stream_id, list((PSEUDO | dict(odd)).items()) if replaces else [*PSEUDO.items(), *odd], flags)


any_frame = st.one_of(
    st.builds(odd_head, stream_ids, odd_headers, endings, st.booleans()),
    st.builds(
        frames.DataFrame, stream_ids, st.sampled_from([b"", b"{}", b"GET / HTTP/1.1\r\n\r\n"]), flags=endings
    ),
    st.builds(head, stream_ids, odd_headers, endings),
    st.builds(frames.RstStreamFrame, stream_ids, st.integers(0, 8)),
    st.builds(frames.WindowUpdateFrame, st.just(0) | stream_ids, st.sampled_from([0, 1, (1 << 31) - 1])),
    st.builds(
        frames.SettingsFrame,
        st.just(0),
        st.dictionaries(st.sampled_from([1, 3, 4, 6]), st.sampled_from([0, 1, 1 << 14]), max_size=1),
    ),
    st.builds(frames.GoAwayFrame, st.just(0), st.integers(0, 3), st.integers(0, 1)),
)
first_heads = st.builds(odd_head, st.just(1), odd_headers, endings, st.booleans())
conversations = st.builds(
    lambda first, rest: b"".join(each.serialize() for each in (first, *rest)),
    first_heads,
    st.lists(any_frame, max_size=5),
)


def read_strictly(received):
    """Each stream's status and body. Raises unless all is whole frames."""
    statuses, bodies, decoder, rest = {}, {}, hpack.Decoder(), memoryview(received)
    decoder.max_allowed_table_size = 1 << 32  # the client may have offered any
    while rest:
        frame, length = frames.Frame.parse_frame_header(rest[:FRAME_HEAD_BYTES], strict=True)
        frame.parse_body(rest[FRAME_HEAD_BYTES : FRAME_HEAD_BYTES + length])
        rest = rest[FRAME_HEAD_BYTES + length :]
        if isinstance(frame, frames.HeadersFrame):
            if status := dict(decoder.decode(frame.data, raw=True)).get(b":status"):  # else trailers
                assert statuses.get(frame.stream_id, 100) == 100, "a second answer"
                statuses[frame.stream_id] = int(status)
        elif isinstance(frame, frames.DataFrame):
            bodies[frame.stream_id] = bodies.get(frame.stream_id, b"") + frame.data
    return {stream_id: (status, bodies.get(stream_id, b"")) for stream_id, status in statuses.items()}


@given(st.lists(st.binary(max_size=20), min_size=1, max_size=4), cuts, cuts)
def test_interleaved_requests_arrive_as_they_were_sent_however_they_are_split(payloads, frame_cuts, cuts):
    streams = {1 + 2 * number: payload for number, payload in enumerate(payloads)}
    sent = [head(stream_id, PSEUDO.items()) for stream_id in streams]
    sent += [frames.DataFrame(n, piece) for n, body in streams.items() for piece in split(body, frame_cuts)]
    sent += [frames.DataFrame(stream_id, flags=["END_STREAM"]) for stream_id in reversed(streams)]
    bench = Bench()

    received = bench.play(split(OPENING + b"".join(frame.serialize() for frame in sent), cuts))

    assert sorted(bench.forwarded) == sorted((b"POST", PSEUDO[b":path"], payload) for payload in payloads)
    assert read_strictly(received) == dict.fromkeys(streams, (200, b"ok"))


@given(conversations | mutated(conversations, [b"\0", b"\x01", b"\x7f", b"\xff"]), cuts)
def test_whatever_a_client_sends_a_200_comes_only_from_a_proper_request_to_the_replica(data, cuts):
    bench = Bench()

    statuses = [status for status, _ in read_strictly(bench.play(split(OPENING + data, cuts))).values()]

    assert statuses.count(200) <= len(bench.forwarded)
    assert set(statuses) <= {100, 200, 400, 431, 501}


GRPC = {b"content-type": b"application/grpc"}
GRPC_CALL = (
    OPENING
    + head(1, (PSEUDO | GRPC | {b":path": b"/a.B/C", b"te": b"trailers"}).items(), ["END_STREAM"]).serialize()
)


def grpc_answer(*sent):
    return b"".join(frame.serialize() for frame in (frames.SettingsFrame(0), *sent))


def grpc_head(status, odd=(), flags=()):
    return head(1, [(b":status", status), *GRPC.items(), *odd], flags)


@given(st.binary(max_size=20), cuts, cuts)
def test_a_grpc_answer_arrives_as_it_was_sent_however_it_is_split(payload, frame_cuts, cuts):
    messages = [frames.DataFrame(1, piece) for piece in split(payload, frame_cuts)]
    answer = grpc_answer(grpc_head(b"200"), *messages, head(1, [(b"grpc-status", b"0")], ["END_STREAM"]))

    assert read_strictly(Bench(split(answer, cuts), "grpc").play([GRPC_CALL])) == {1: (200, payload)}


grpc_heads = st.builds(
    grpc_head, st.sampled_from([b"200", b"200", b"503", b"100", b"x"]), odd_headers, endings
)
grpc_answers = st.lists(grpc_heads | any_frame, max_size=4).map(lambda sent: grpc_answer(*sent))


@given(grpc_answers | mutated(grpc_answers, [b"\0", b"\x01", b"\xff"]), cuts)
def test_whatever_a_grpc_replica_sends_the_call_gets_an_answer(data, cuts):
    ((status, _),) = read_strictly(Bench(split(data, cuts), "grpc").play([GRPC_CALL])).values()

    assert status >= 200
