"""Input files as people save them, and the order of their lines."""

import io

import pytest

from capq.batches import reading
from capq.batches.layout import Problem
from capq.batches.order import order
from testbed.batches import jsonl, line
from testbed.prompts import CHAT, chat

LINES = [line("é", chat("one\u2028line")), line(2, chat("日本語"))]
TEXT = jsonl(LINES).decode()


def read(content):
    return list(reading.requests_in(io.BufferedReader(io.BytesIO(content)), CHAT))


def problems(content):
    return [(each.line, each.code) for each in read(content) if isinstance(each, Problem)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \t\n\n", "\n\ufeff"])
def test_every_way_of_saving_gives_the_same_requests(encoding, newline):
    for text in (TEXT, TEXT.removesuffix("\n")):
        assert read(text.replace("\n", newline).encode(encoding)) == read(TEXT.encode())
    assert [each.custom_id for each in read(TEXT.encode())] == ["é", "2"]


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (b'{"custom_id": "a",', "invalid_json_line"),
        (b"[]", "invalid_request"),
        (jsonl([line("a") | {"body": "text"}]), "invalid_request"),
        (jsonl([line("a") | {"method": "GET"}]), "invalid_request"),
        (jsonl([line("")]), "invalid_custom_id"),
        (jsonl([line(2)]), "duplicate_custom_id"),
        (jsonl([line("a", url="/v1/embeddings")]), "mismatched_endpoint"),
        (jsonl([line("ü")]).decode().encode("cp1252"), "invalid_encoding"),
        (b"a" * (reading.MAX_LINE_LENGTH + 1), "line_too_long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_by_its_number_in_the_file(bad, code):
    assert problems(TEXT.encode() + b"\r\n" + bad) == [(4, code)]


def test_the_line_past_the_limit_is_named(monkeypatch):
    monkeypatch.setattr(reading, "MAX_REQUESTS", 2)

    assert problems(TEXT.encode() + b"\n") == []
    assert problems(jsonl(map(line, range(9)))) == [(3, "too_many_requests")]


def test_lines_go_by_model_and_then_in_one_run_for_each_replica():
    lines = [(model, prefix + bytes([n])) for n in range(2) for prefix in (b"b", b"a") for model in "yx"]

    sent = [lines[index] for index in order(lines, replicas=2)]

    assert [model + hashes[:1].decode() for model, hashes in sent] == ["xa", "xb"] * 2 + ["ya", "yb"] * 2
    assert sorted(sent) == sorted(lines) and order([], 0) == []
