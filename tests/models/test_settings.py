"""The settings of models and providers, and the headers in which providers tell their limits."""

import pytest

from capq.apis.answer import Answer
from capq.apis.limits import limits_in
from capq.broker.core import protocol_needed
from capq.broker.overlay import Overlay
from capq.cli.check.findings import in_settings
from capq.config.document import ConfigError
from capq.config.schema import Config
from capq.config.sources import Sources

NOW = 1_800_000_000.0  # 2027-01-15 08:00:00 UTC
POOLS = "pools: {gpus: {replicas: ['http://a']}, cloud: {provider: true, replicas: ['https://b']}}\n"


def load(tmp_path, text):
    (file := tmp_path / "capq.yaml").write_text(text)
    return Sources(file, environment={}).load()


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        ("{a*b: {targets: [gpus]}}", "a wildcard may only end a name"),
        ("{chat: {targets: []}}", "targets"),
        ("{chat: {targets: [gpu]}}", "did you mean 'gpus'"),
        ("{chat: [gpu]}", "did you mean 'gpus'"),
        ("{chat: [{pool: gpus, maxwait: 2s}]}", "max_wait"),
        ("{chat: {targets: [gpus, gpus]}}", "same pool and model"),
        ("{chat: {targets: [{pool: gpus, weight: 0}]}}", "none could serve"),
        ("{chat: {targets: [{pool: gpus, model: 'a*'}]}}", "without a wildcard"),
        ("{chat: {targets: [{pool: gpus, maxwait: 2s}]}}", "max_wait"),
    ],
)
def test_a_mistake_is_named(tmp_path, models, cause):
    with pytest.raises(ConfigError, match=cause):
        load(tmp_path, f"{POOLS}models: {models}")


@pytest.mark.parametrize(
    "other",
    [
        "{provider: true, replicas: ['https://b'], api_key: another}",
        "{provider: true, replicas: [{url: 'https://b', headers: {x-api-key: another}}]}",
        "{replicas: ['https://b/v1']}",
        "{fallback: 'https://b'}",
    ],
)
def test_no_other_pool_can_use_a_providers_account(tmp_path, other):
    cloud = "{provider: true, replicas: ['https://b'], api_key: k}"
    assert len(load(tmp_path, f"pools: {{other: {cloud}, cloud: {cloud}}}").pools) == 2
    with pytest.raises(ConfigError, match="is the provider of pool"):
        load(tmp_path, f"pools: {{other: {other}, cloud: {cloud}}}")


def test_check_warns_of_settings_that_do_nothing(tmp_path):
    models = "models: {chat: {targets: [{pool: gpus, weight: 1}, {pool: cloud, max_wait: 1s}]}}\n"
    texts = " ".join(
        each.text for each in in_settings(load(tmp_path, POOLS + models + "tenants: {a: {keys: k}}"))
    )

    assert all(
        words in texts for words in ("nothing is drawn", "no next one", "no tenant's `pools` names it")
    )


@pytest.mark.parametrize(
    ("cloud", "warning"),
    [
        ("{replicas: 'https://llm.vendor.example', api_key: k}", "without `provider: true`"),
        ("{replicas: [{url: 'https://llm.vendor.example', headers: {x-api-key: k}}]}", "`provider: true`"),
        ("{replicas: 'https://api.openai.com/v1'}", "without `provider: true`"),
        ("{replicas: 'https://llm.vendor.example'}", ""),
        ("{replicas: 'https://b.own.example', api_key: k}", ""),
        ("{replicas: 'https://10.0.0.1, https://b.ns.svc', api_key: k}", ""),
        ("{provider: true, replicas: 'https://b', api_key: os.environ/CLOUD_KEY}", "write ${CLOUD_KEY}"),
        ("{provider: true, replicas: 'https://b'}", "has no `api_key`"),
        ("{provider: true, replicas: [{url: 'https://b', headers: {x-api-key: k}}]}", ""),
        ("{provider: true, replicas: 'https://b/v4/chat/completions', api_key: k}", "write https://b/v4"),
        ("{provider: true, replicas: 'https://b/v1/chat/completions', api_key: k}", ""),  # That is dropped.
    ],
)
def test_check_warns_of_a_provider_that_is_set_up_wrongly(tmp_path, cloud, warning):
    pools = f"pools: {{gpus: {{replicas: 'https://a.own.example'}}, cloud: {cloud}}}"
    config = load(tmp_path, f"defaults: {{api_key: own}}\n{pools}\nmodels: {{chat: [gpus, cloud]}}")

    assert [warning in each.text for each in in_settings(config)] == [True] * bool(warning)


def test_a_provider_that_is_added_at_run_time_takes_no_key_from_the_defaults():
    overlay = Overlay(Config(defaults={"api_key": "for-the-engines"}))

    overlay.set_pool("cloud", {"provider": True})
    overlay.set_pool("gpus", {})

    assert [pool.api_key for pool in overlay.pools().values()] == [None, "for-the-engines"]


@pytest.mark.parametrize(
    "settings",
    [
        {"models": {"chat": {"targets": ["a"]}}},
        {"pools": {"a": {"provider": True}}},
        {"pools": {"a": {"models": ["b"]}}},
        {"tenants": {"a": {"models": ["b"]}}},
    ],
)
def test_frontends_that_would_ignore_a_setting_are_refused(settings):
    config = Config(**settings)

    assert protocol_needed(config, config.pools).protocol == 3


@pytest.mark.parametrize(
    ("reset", "seconds"),
    [
        *[("6m0s", 360), ("1h2m3.5s", 3723.5), ("20ms", 0.02), ("12", 12), ("2027-01-15T08:00:30Z", 30)],
        *[("1800000009", 9), ("1800000009000", 9), ("Fri, 15 Jan 2027 08:01:00 GMT", 60)],
        *[(each, 0) for each in ("-1", "0", "soon", "nan", "inf", "1.2.3s", "2020-01-01T00:00:00Z", "")],
    ],
)
def test_a_time_is_read_in_each_form_that_providers_use(reset, seconds):
    names = [("x-ratelimit-remaining-requests", "x-ratelimit-reset-requests")]
    names.append(("anthropic-ratelimit-requests-remaining", "anthropic-ratelimit-requests-reset"))
    for remaining, resets in names:
        fields = {remaining.encode(): b"3", resets.encode(): reset.encode(), b"retry-after": reset.encode()}
        limits = limits_in(503, fields, Answer(), NOW)

        assert (limits.requests_reset_s, limits.retry_after_s) == pytest.approx((seconds, seconds))
        assert limits.requests_left == (3 if seconds else 0)


@pytest.mark.parametrize(
    ("status", "error", "fields", "has_no_credit"),
    [
        (429, {"code": "credit_balance_exhausted"}, {}, True),
        (429, {"code": "project_spend_limit_exceeded"}, {}, True),
        (400, {"message": "Your credit balance is too low to access the API."}, {}, True),
        (402, {}, {}, True),
        (402, {}, {b"retry-after": b"5"}, False),
        (429, {"code": "slow_down"}, {}, False),
        (400, {"message": "insufficient_quota is no valid role"}, {}, False),
        (400, {"message": "Unknown parameter: 'Your credit balance is too low'"}, {}, False),
    ],
)
def test_no_credit_is_told_apart_from_a_pause_and_from_a_clients_words(status, error, fields, has_no_credit):
    answer = Answer()
    answer.fail(error)

    limits = limits_in(status, fields, answer, NOW)

    assert limits.has_no_credit is has_no_credit
    assert (limits.retry_after_s > 0) is (status != 400 and not has_no_credit)
