"""What people type: addresses, durations, sizes and configuration files."""

import math
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from capq.config.document import ConfigError
from capq.config.schema import Config
from capq.config.sources import Override, Sources
from capq.config.values import Seconds, Size
from capq.net.addresses import broker_addresses, replica_url
from tests.fuzz.strategies import mutated, short_text

FILE = b"""
defaults: &common
  capacity: 4
  timeouts: {queue: 1m30s}
pools:
  chat:
    <<: *common
    aliases: {small: tiny}
    replicas:
      - http://gpu-1:8000
      - {url: "gpu-2:8000/v1", capacity: 64, api_key: "${KEY}"}
frontend:
  limits: {body_size: 32MiB}
"""
YAML_SYNTAX = [
    *(b"\n", b"  ", b"\t", b": ", b"- ", b"? ", b"[", b"{", b"}", b'"', b"'", b"#", b"|", b"~", b"\n---\n"),
    *(b"&a ", b"*a ", b"*common", b"<<: ", b"!!binary ", b"${UNSET}", b"$${", b"\\ud800", b"9" * 400),
]
KEYS = ["pools", "*", "chat", "replicas", "0", "7", "url", "capacity", "defaults", "timeouts", "frontend", ""]
URL_PARTS = [
    *("http://", "https://", "unix:", "gpu", "LOCALHOST", "1.2.3.4", "[::1]", "[", "]", "ß", "²", ":", ":80"),
    *(":8000", ":0", ":99999", "/", "/v1", "/models", ".", "%", "%25", "@", "?", " ", ",", "\n", "\ud800"),
]
QUANTITY_PARTS = [
    "0",
    "1",
    "30",
    ".",
    "-",
    "e9",
    " ",
    "ms",
    "s",
    "m",
    "h",
    "KiB",
    "MB",
    "٣",
    "inf",
    "9" * 400,
]


def spelled_with(parts):
    return st.lists(st.sampled_from(parts) | short_text(2), max_size=5).map("".join)


@given(spelled_with(URL_PARTS))
def test_a_replicas_url_is_refused_or_has_one_spelling_that_fits_a_request(text):
    try:
        url = replica_url(text)
    except ValueError as error:
        assert type(error) is ValueError, "a library's own message names no fix"
        return

    assert replica_url(url) == url
    assert url.isascii() and url.isprintable() and " " not in url
    assert not url.startswith(("http://", "https://")) or urlsplit(url).hostname


@given(spelled_with(URL_PARTS))
def test_brokers_addresses_are_refused_or_have_one_spelling(text):
    try:
        addresses = broker_addresses(text)
    except ValueError as error:
        assert type(error) is ValueError, "a library's own message names no fix"
        return

    assert addresses and broker_addresses(",".join(addresses)) == addresses


@pytest.mark.parametrize("adapter", [TypeAdapter(Seconds), TypeAdapter(Size)], ids=["duration", "size"])
@given(text=spelled_with(QUANTITY_PARTS))
def test_a_quantity_is_refused_or_is_a_finite_number(adapter, text):
    try:
        value = adapter.validate_python(text)
    except ValidationError:
        return

    assert 0 <= value < math.inf
    assert any(character.isdigit() for character in text) and "-" not in text


@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 999), st.sampled_from(["", " "]))
def test_the_parts_of_a_quantity_add_up(large, middle, small, gap):
    duration = TypeAdapter(Seconds).validate_python(f"{large}h{gap}{middle}{gap}m{small}ms")
    size = TypeAdapter(Size).validate_python(f"{large}MiB{gap}{middle}{gap}kB{small}b")

    assert duration == pytest.approx(3600 * large + 60 * middle + small / 1000)
    assert size == (large << 20) + 1000 * middle + small


overrides = st.builds(
    Override,
    st.lists(st.sampled_from(KEYS), min_size=1, max_size=5).map(tuple),
    spelled_with(["1", "gpu-3", "[", "]", "{", "}", "url: ", ", ", "${KEY}"]),
    st.just("--set"),
)


@given(data=mutated(st.just(FILE), YAML_SYNTAX), flags=st.lists(overrides, max_size=1))
def test_any_file_loads_or_is_refused_without_its_secrets(tmp_path_factory, data, flags):
    file = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    file.write_bytes(data)
    is_key_in_place = b', api_key: "${KEY}"}' in data and not flags

    try:
        config = Sources(file, flags=flags, environment={"KEY": "hunter2"}).load()
    except ConfigError as error:
        assert str(error) and not (is_key_in_place and "hunter2" in str(error))
        return

    assert Config.model_validate(config.model_dump()) == config
