"""The file of replicas, as people and tools write it."""

from contextlib import aclosing
from pathlib import Path

import pytest

from capq.broker.discovery import file
from capq.broker.discovery.source import DiscoveryError
from capq.config.document import ConfigError

A, B = "http://gpu-1:8000", "http://[fd00::2]:8000"


def parse(text, protocol="http"):
    return file.parse_replicas(text if isinstance(text, bytes) else text.encode(), "replicas", protocol)


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n{B}\n",
        f"\ufeff# the fleet: two\r\n{A}/v1/ \r\n\r\n\t{B}  # new\r\n",
        f"{A}\r{B}",
        f"{A}\r\n{B}\r\n".encode("utf-16"),
        f"- {A}\r\n- {B}\r\n".encode("utf-16"),
        "gpu-1:8000\n[fd00::2]:8000\nGPU-1:8000",
        f'"{A}", "{B}",',
        f"{A} {B}",
        f"---\n# the fleet\n- {A}\n- url: {B}\n",
        f"\ufeffreplicas:\r\n  - {A}\r\n  - {B}\r\n",
        f'["{A}","{B}"]'.replace("/", "\\/"),
        f'\t[{{"url"\n:"{A}","name":"\\ud83d\\ude00"}},"{B}"]',
        f'["{A}", {{"url": "{B}", "zone": null}}]',
        f'{{\n\t"replicas": [\n\t\t"{A}",\n\t\t"{B}"\n\t]\n}}',
    ],
)
def test_any_ordinary_spelling_gives_the_same_replicas(text):
    assert list(parse(text)) == [A, B]


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# none today\n", "[]", "replicas:\n", "replicas: []"])
def test_a_file_may_name_no_replica(text):
    assert parse(text) == {}


def test_entries_have_their_own_settings(monkeypatch):
    monkeypatch.setenv("GPU_KEY", "secret")

    (replica,) = parse(f'- {{url: "{A}", capacity: 4, zone: west, api_key: "${{GPU_KEY}}"}}').values()

    assert (replica.capacity, replica.zone, replica.api_key) == (4, "west", "secret")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"url\n{A}", "replicas:1: expected only URLs"),
        (f"{A}\ngpu-2:8000 sk-secret", "replicas:2: expected only URLs"),
        (f"{A}\nhttp:/", "replicas:2: .* no valid host"),
        (f"{A}\ntcp://gpu-2:8000", "replicas:2: .* must start with http"),
        (f"{A}\n# caf\xe9".encode("latin-1"), "replicas:2: .* UTF-8"),
        (f"- {A}\n- url: {B}\n  capacty: 2", r"replicas:3: .*did you mean `capacity`"),
        (f"replicas:\n- url: {A}\n  capacity: many", r"replicas:3: .*a whole number"),
        (f'["{A}",\n"http://gp', "replicas:2: not valid JSON"),
        (f"servers:\n- {A}", "replicas:1: expected only URLs, or a list"),
    ],
)
def test_one_bad_entry_fails_the_file_and_names_its_line(text, message):
    with pytest.raises(ConfigError, match=message) as raised:
        parse(text)

    assert "secret" not in str(raised.value)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(file, "STILL_S", 0)


@pytest.mark.anyio
async def test_a_config_maps_swapped_link_is_followed_until_the_file_is_gone(tmp_path, quick):
    def publish(version, url):
        (tmp_path / version).mkdir()
        (tmp_path / version / "replicas").write_text(url)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    publish("..1", A)
    (tmp_path / "replicas").symlink_to("..data/replicas")
    async with aclosing(file.follow_file(tmp_path / "replicas", "http", 0.001)) as answers:
        assert list(await anext(answers)) == [A]
        publish("..2", B)
        assert list(await anext(answers)) == [B]
        (tmp_path / "..data").unlink()
        with pytest.raises(DiscoveryError, match="No such file"):
            await anext(answers)


@pytest.mark.anyio
async def test_a_file_is_not_believed_while_it_grows(monkeypatch, quick):
    whole = f"{A}\n{B}\n".encode()
    reads = iter([b"", whole[:15], whole[:18], whole, whole, whole])
    monkeypatch.setattr(file, "file_bytes", lambda _path: next(reads))

    async with aclosing(file.follow_file(Path("replicas"), "http", 0.001)) as answers:
        assert list(await anext(answers)) == [A, B]
