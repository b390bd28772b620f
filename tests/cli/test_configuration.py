"""Settings as people write them, and what they are told when they get one wrong."""

import codecs
import json

import pytest
import yaml
from click.testing import CliRunner

from capq.cli import main, options, server_commands
from capq.config.document import ConfigError
from capq.config.sources import Override, Sources
from capq.net.addresses import broker_addresses, http_url, replica_key

FILE = """\
defaults:
  timeouts: {queue: 1m30s, gap: 500ms}
pools:
  chat:
    capacity: 32
    timeouts:
      gap: 5m
    replicas:
      - gpu-1:8000/v1/
      - {url: "http://gpu-2:8000", capacity: 64, api_key: "${KEY}"}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, flags=(), **environment):
        path = tmp_path / "capq.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        file = path.relative_to(tmp_path)
        return Sources(file, flags=flags, environment={"KEY": "0123"} | environment).load()

    return load


@pytest.mark.parametrize(
    "saved",
    [
        FILE,
        FILE.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.encode("utf-16"),
        "---\n" + FILE.rstrip(),
        FILE + "frontend:\n  # port: 80\n",
        codecs.BOM_UTF8 + json.dumps(yaml.safe_load(FILE), indent="\t").encode(),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(load, saved):
    chat = load(saved).pools["chat"]

    assert [(each.url, each.capacity, each.api_key) for each in chat.replicas] == [
        ("http://gpu-1:8000", None, None),
        ("http://gpu-2:8000", 64, "0123"),
    ]
    assert (chat.capacity, chat.timeouts.queue, chat.timeouts.gap) == (32, 90, 300)


def test_flags_beat_variables_which_beat_the_file(load):
    variables = {"CAPQ_POOLS__CHAT__CAPACITY": "8"}
    flag = Override(("pools", "*", "capacity"), "4", "--capacity")

    assert load(FILE, **variables).pools["chat"].capacity == 8
    assert load(FILE, [flag], **variables).pools["chat"].capacity == 4


def test_anchors_and_merges_work(load):
    config = load("pools:\n  a: &same {capacity: 3, retries: 1}\n  b:\n    <<: *same\n    retries: 0\n")

    assert (config.pools["b"].capacity, config.pools["b"].retries) == (3, 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "pools:\n  a:\n    capacty: 3",
            "capq.yaml:3: pools.a.capacty: unknown key; did you mean `capacity`?",
        ),
        (
            "pools:\n  a:\n    capacity: many",
            "capq.yaml:3: pools.a.capacity: expected a whole number, not 'many'",
        ),
        (
            "pools:\n  a:\n    capacity: 0",
            "capq.yaml:3: pools.a.capacity: expected greater than or equal to 1",
        ),
        ("pools:\n  a: {}\n  a: {}", "capq.yaml:3: pools.a is repeated; the first is on line 2"),
        ("pools:\n\ta: {}", "capq.yaml:2: not valid YAML"),
        ("workers: 2", "capq.yaml:1: workers: unknown key; did you mean `frontend.workers`?"),
        ("pools:\n  a:\n    replicas:\n    - h:1\n    - ftp://h", "'ftp://h' must start with http://"),
        ("pools:\n  a:\n    replicas:\n    - h:1\n    - h:99999", "capq.yaml:5: pools.a.replicas[1].url: "),
        ("defaults:\n  timeouts:\n    queue: soon\npools: {a: }", "capq.yaml:3: defaults.timeouts.queue: "),
        ("broker:\n  token: ${NOPE}", "capq.yaml:2: broker.token: the variable NOPE is not set"),
        ("pools:\n  a: {api_key: ${KEY}}", "put single quotes around a value that has {"),
        ("- http://gpu-1:8000", "capq.yaml:1: expected `key: value` lines"),
        (b"pools: {}\n# caf\xe9", "capq.yaml:2: this is not plain text; save the file as UTF-8"),
        ("tenants:\n  a:\n    keys: [$KEY]", "capq.yaml:3: tenants.a.keys[0]: a variable needs braces"),
        ("pools: {chat: }\ntenants:\n  a: {pools: [chta]}", "capq.yaml:3: tenants.a.pools: there is no pool"),
        ("```yaml\npools: {}\n```", "capq.yaml:1: not valid YAML"),
        pytest.param("a: " + "[" * 1_000_000, "nest", id="deep"),  # A newer libyaml words this itself.
        ("a: &a [*a]", "nested too deeply"),
    ],
)
def test_a_mistake_gets_one_line_with_its_place_and_a_fix(load, content, message):
    with pytest.raises(ConfigError) as raised:
        load(content)

    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "content",
    [
        "pools:\n  a:\n    api_key: [MARKER]",
        'pools:\n  a:\n    api_key: "MARKER\\u00e9"',
        'pools:\n  a:\n    api_key: "MARKER',
        "pools:\n  a:\n    replicas: [http://user:MARKER@gpu-1]",
        "pools:\n  a:\n    replicas: ['http://gpu-1?key=MARKER']",
        "pools:\n  a:\n    proxy: socks5://user:MARKER@proxy",
    ],
)
def test_an_error_never_repeats_a_secret(load, content):
    with pytest.raises(ConfigError) as raised:
        load(content)

    assert "MARKER" not in str(raised.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("gpu-1:8000", "http://gpu-1:8000"),
        (" HTTP://GPU-1:8000/ ", "http://gpu-1:8000"),
        ("https://gpu-1:443/v1", "https://gpu-1"),
        ("http://gpu-1/team/a/v1/chat/completions", "http://gpu-1/team/a"),
        ("[0:0::1]:8000", "http://[::1]:8000"),
        ("bücher.example:80", "http://xn--bcher-kva.example"),
    ],
)
def test_a_url_has_one_spelling(typed, meant):
    assert http_url(typed) == meant


def test_localhost_is_the_loopback_address():
    assert replica_key("http://localhost:1") == replica_key("http://127.0.0.1:1")
    assert replica_key("http://localhost.example:1") != replica_key("http://127.0.0.1.example:1")


def test_a_brokers_address_may_leave_out_its_host_or_its_port():
    assert broker_addresses("a, :1,2 http://b:3/") == ["a:7771", "127.0.0.1:1", "127.0.0.1:2", "b:3"]


def test_only_a_near_miss_of_a_variable_gets_a_warning():
    commands = (server_commands.serve, server_commands.broker, server_commands.frontend)
    flags = {each.name for command in commands for each in command.params} - {"urls", "settings", "take_over"}
    assert {name.upper() for name in flags} <= set(options._ALL_VARIABLES)
    others = ("SERVICE_HOST", "BROKER_SERVICE_PORT", "PORT_7770_TCP", "READ_TOKEN", "BROKER")
    env = {f"CAPQ_{name}": "1" for name in ("ELECTT", *others)} | {"CAPQ_BROKERS_PORT": "tcp://127.0.0.1:1"}

    done = CliRunner().invoke(main, ["check", "--offline", "gpu-1:8000"], env=env)

    warnings = [line for line in done.output.splitlines() if "variable" in line]
    assert warnings == ["warning: capq has no variable CAPQ_ELECTT; did you mean CAPQ_ELECT?"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("is_ascii", [True, False])
def test_json_that_is_no_yaml_is_read_as_json(load, encoding, is_ascii):
    aliases = {"a\U0001f600": "b\x7f\x85 \u2028c", "x" * 2000: "null", "<<": "~"}
    pool = {"aliases": aliases, "capacity": 1e16, "timeouts": {"gap": 1e-5}, "resume": False, "api_key": None}
    document = {"$schema": "capq.schema.json", "pools": {"chat": pool}}
    text = json.dumps(document, ensure_ascii=is_ascii, indent="\t", separators=(",", "\n:"))

    chat = load(f"\t{text}\t".replace("1e+16", "1E+2").encode(encoding)).pools["chat"]

    assert (chat.aliases, chat.capacity, chat.timeouts.gap, chat.resume) == (aliases, 100, 1e-5, False)


def test_a_mistake_in_json_is_named_by_its_line(load):
    pool = {"aliases": {'"{[': "\\"}, "replicas": [], "retries": None, "capacity": "many"}

    with pytest.raises(ConfigError, match=r"capq\.yaml:9: pools\.chat\.capacity: expected a whole number"):
        load(json.dumps({"pools": {"chat": pool}}, indent=1))
    with pytest.raises(ConfigError, match=r"capq\.yaml:3: not valid JSON .* no comments"):
        load('{\n "pools": {},\n // Who may call: \n "tenants": {}\n}')


@pytest.mark.parametrize(
    ("rest", "has_hint"),
    [
        ("/* none */ {}}}", True),
        ("{'a': {}}, \"b\": [}", True),
        ("{a: [}", True),
        ('{"a": {"replicas": ["h:1"', False),
        ('{"a": {} "b": {}}}', False),
        ('{"a": {},, "b": {}}}', False),
    ],
)
def test_json_gets_the_hint_about_comments_and_quotes_only_for_those(load, rest, has_hint):
    with pytest.raises(ConfigError, match="not valid JSON") as raised:
        load('{"pools": ' + rest)

    assert ("no comments" in str(raised.value)) == has_hint
