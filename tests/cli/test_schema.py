"""The published JSON Schema has to agree with the loader."""

import json
import re

import pytest
import yaml
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from capq.cli import main
from capq.config.document import ConfigError
from capq.config.sources import Sources
from tests.cli.test_docs import PAGES, ROOT, blocks

PUBLISHED = (ROOT / "docs/config.schema.json").read_text()
VALIDATOR = Draft202012Validator(json.loads(PUBLISHED))


def test_the_published_schema_is_current_and_valid():
    is_current = CliRunner().invoke(main, ["schema"]).output == PUBLISHED

    assert is_current, "run scripts/document-settings"
    VALIDATOR.check_schema(VALIDATOR.schema)


def test_it_accepts_the_configurations_of_the_docs_and_of_deploy():
    shown = [block for page in PAGES for block in blocks(page, "yaml")]
    deployed = [path.read_text() for path in (ROOT / "deploy").rglob("*.yaml")]
    for texts in (shown, deployed):
        configurations = [yaml.safe_load(text) for text in texts if re.search("^pools:", text, re.M)]
        assert configurations
        for configuration in configurations:
            VALIDATOR.validate(configuration)


def verdicts(text, tmp_path):
    (tmp_path / "capq.yaml").write_text(text)
    try:
        loads = bool(Sources(tmp_path / "capq.yaml", environment={"N": "1", "HOW": "wait"}).load())
    except ConfigError:
        loads = False
    return {"loader": loads, "schema": VALIDATOR.is_valid(yaml.safe_load(text))}


@pytest.mark.parametrize(
    "text",
    [
        "defaults: {timeouts: {queue: 30s, gap: 1m 30S, connect: 0.5, total: '7'}}",
        "frontend: {limits: {body_size: 32MiB, head_size: 65536, buffered_body_size: 1.5 gb}}",
        "pools: {a: {replicas: [gpu-1:8000, {url: 'http://gpu-2', capacity: '4', api_key: 123}]}}",
        "pools: {a: {replicas: 'gpu-1:8000, gpu-2:8000', retry_on: died, drained: 'No'}}",
        "pools: {a: {capacity: '${N}', drained: '${N}', when_down: '${HOW}', timeouts: {queue: '${N}s'}}}",
        "{pools: {a: , b: {capacity: , tls: , replicas: }}, tenants: {t: }, frontend: }",
        "{pools: {a: , b: }, models: {chat: [a, {pool: b}], code: {targets: [a]}}}",
        "pools: {a: {replicas: [{url: gpu-1, zone: , headers: {x-team: }}]}}",
        "pools: {a: {discovery: {kubernetes: {service: vllm, port: 8000}, grace: 0}}}",
    ],
)
def test_both_accept(text, tmp_path):
    assert verdicts(text, tmp_path) == {"loader": True, "schema": True}


@pytest.mark.parametrize(
    "text",
    [
        "pool: {}",
        "pools: [a]",
        "{pools: {a: }, models: {chat: []}}",
        "pools: {a: {capacty: 3}}",
        "pools: {a: {capacity: 0}}",
        "pools: {a: {capacity: 1.5}}",
        "pools: {a: {capacity: many}}",
        "pools: {a: {drained: maybe}}",
        "pools: {a: {placement: random}}",
        "pools: {a: {retry_on: [never]}}",
        "pools: {a: {replicas: [{capacity: 3}]}}",
        "pools: {a: {replicas: [{url: }]}}",
        "pools: {a: {replicas: [{url: gpu-1, weight: 3}]}}",
        "pools: {a: {discovery: {kubernetes: {port: http}}}}",
        "defaults: {timeouts: {queue: 5 minutes}}",
        "defaults: {timeouts: {queue: 0}}",
        "defaults: {replicas: [gpu-1]}",
        "frontend: {limits: {body_size: 30s}}",
        "frontend: {port: 70000}",
    ],
)
def test_both_refuse(text, tmp_path):
    assert verdicts(text, tmp_path) == {"loader": False, "schema": False}
