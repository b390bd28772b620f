"""The simulator, and what placement achieves in it."""

import codecs
import gzip
import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from capq.cli import simulate as command
from capq.sim.contest import ROUTERS, contest
from capq.sim.engine import Hardware
from capq.sim.synthetic import chats

ROWS = [
    json.dumps(
        {"timestamp": 100 * n, "input_length": 1100, "output_length": 9, "hash_ids": [2**64 - 1, n % 3]}
    )
    for n in range(20)
]


def scaled(times, **changes):
    usual = Hardware()
    costs = ("step_s", "prefill_s", "attention_s", "kv_read_s")
    return replace(usual, **{cost: getattr(usual, cost) * times for cost in costs}, **changes)


@pytest.mark.parametrize("times", [0.1, 1, 30])
def test_first_tokens_come_sooner_than_by_the_sglang_rule_at_any_speed(times):
    workload, fleet = chats(150, per_second=5 / times, think_s=10 * times), [scaled(times)] * 4
    ours, theirs = contest("capq", workload, fleet), contest("sglang", workload, fleet)
    assert ours.failed == 0
    assert ours.mean_first_token_s < 0.75 * theirs.mean_first_token_s
    assert ours.mean_finish_s < 1.1 * theirs.mean_finish_s


@pytest.mark.parametrize("streaming", [True, False])
def test_a_mixed_fleet_does_better_than_by_least_load(streaming):
    workload = chats(150, per_second=3, streaming=streaming)
    fleet = [scaled(0.5)] * 2 + [scaled(2, kv_tokens=200_000)] * 2
    ours, theirs = contest("capq", workload, fleet), contest("least-loaded", workload, fleet)
    assert ours.mean_first_token_s < 0.7 * theirs.mean_first_token_s


def test_conversations_that_outgrow_the_caches_do_not_thrash_them(monkeypatch):
    workload = chats(40, per_second=0.4, opening_tokens=30_000, turns=20, think_s=5, answer_tokens=100)
    workload = [turns for turns in workload if turns[-1].prompt < 90_000]
    fleet = [Hardware(kv_tokens=150_000)] * 2
    protected = contest("capq", workload, fleet)
    monkeypatch.setattr("capq.broker.core.placement.cache_aware.holding.PROTECTION_PREFILLS", 0)
    unprotected = contest("capq", workload, fleet)
    assert protected.cached > unprotected.cached + 0.03
    assert protected.mean_finish_s < unprotected.mean_finish_s


def test_nobody_waits_for_warm_caches_where_recomputing_is_quick(monkeypatch):
    workload = chats(40, per_second=0.4, opening_tokens=30_000, turns=20, think_s=5, answer_tokens=100)
    workload = [turns for turns in workload if turns[-1].prompt < 90_000]
    fleet = [Hardware(kv_tokens=150_000, prefill_s=5e-6, attention_s=1.6e-10)] * 2
    as_needed = contest("capq", workload, fleet)
    monkeypatch.setattr("capq.broker.core.placement.cache_aware.holding._need_of_caches", lambda *_: 1)
    always = contest("capq", workload, fleet)
    assert as_needed.mean_first_token_s < 0.8 * always.mean_first_token_s


def simulate(*arguments):
    return CliRunner().invoke(command.simulate, list(map(str, arguments)), catch_exceptions=False)


def test_the_report_has_every_router():
    output = simulate("--requests", 40).output
    assert tuple(ROUTERS) == command.ROUTERS
    assert "40 requests" in output
    assert all(output.count(f" {name} ") == 2 for name in ROUTERS)


def test_sizing_finds_the_fewest_replicas():
    def figures(*more):
        return json.loads(simulate("--requests", 200, "--router", "capq", "--json", *more).output)["capq"]

    needed = figures("--size-for", 90, "--replicas", 1)["replicas_needed"]
    assert figures("--replicas", needed - 1)["on_target"] < 0.9 <= figures("--replicas", needed)["on_target"]


def test_sizing_says_when_no_number_is_enough():
    assert "out of reach" in simulate("--requests", 20, "--size-for", 99, "--first-token", 0.001).output


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_may_have_a_bom_crlf_and_blank_lines(tmp_path, pack):
    (trace := tmp_path / "trace").write_bytes(pack(codecs.BOM_UTF8 + "\r\n\r\n".join(ROWS).encode()))
    assert json.loads(simulate(trace, "--json").output)["capq"]["cached"] > 0.3


def test_a_trace_of_conversations(tmp_path):
    turns = [
        {"think_s": 1, "input_length": 512 * n, "output_length": 5, "keep": n - 1, "add": [n]} for n in (1, 2)
    ]
    (trace := tmp_path / "trace").write_text(json.dumps({"turns": turns}))
    figures = json.loads(simulate(trace, "--json", "--users", 3, "--turns", 4).output)
    assert figures["capq"]["cached"] == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"\n", "has no requests"),
        (ROWS[0].encode() + b"\n\n{", "line 3"),
        (ROWS[0].replace("1100", "-1").encode(), "line 1: Expected `int` >= 0"),
        (b'{"timestamp": 0}', "input_length"),
        (b"\xff\xfe{\x00", "line 1"),
        (gzip.compress("\n".join(ROWS).encode(), mtime=0)[:-20], "ended before"),
    ],
    ids=["empty", "cut", "negative", "missing", "utf-16", "cut-gzip"],
)
def test_a_bad_trace_is_named(tmp_path, content, complaint):
    (trace := tmp_path / "trace").write_bytes(content)
    result = simulate(trace)
    assert result.exit_code == 1 and complaint in result.output


@pytest.mark.parametrize("flag", ["--rate=nan", "--hardware=gpus=2", "--hardware=step_s=0", "--replicas=0"])
def test_a_bad_flag_is_refused(flag):
    assert simulate(flag).exit_code == 2
