"""The simulator, and what placement achieves in it."""

import codecs
import gzip
import json
import math
from dataclasses import replace

import pytest
from click.testing import CliRunner

from capq.cli import simulate as command
from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.sim.broker_router import BrokerRouter
from capq.sim.contest import FLOOR, ROUTERS, contest
from capq.sim.hardware import Hardware, Reports
from capq.sim.replay import HOP_S, Replay
from capq.sim.score import LatencyTarget, score
from capq.sim.synthetic import chats
from capq.sim.trace import block_tokens_of, read_trace
from capq.sim.workload import Turn, chain

ROWS = [
    json.dumps(
        {"timestamp": 100 * n, "input_length": 1100, "output_length": 9, "hash_ids": [2**64 - 1, n % 3]}
    )
    for n in range(20)
]


def scaled(times, **changes):
    usual = Hardware()
    names = ("step_s", "prefill_s", "attention_s", "kv_read_s")
    return replace(usual, **{cost: getattr(usual, cost) * times for cost in names}, **changes)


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


def long_chats():
    workload = chats(40, per_second=0.6, opening_tokens=30_000, turns=20, think_s=5, answer_tokens=100)
    return [turns for turns in workload if turns[-1].prompt < 90_000]


def learned(workload, fleet):
    """Returns the score, and what the pool has learned."""
    router = BrokerRouter(fleet)
    result = score(Replay(router, fleet).run(workload), LatencyTarget())
    (state,) = router.driver.core._placement._pools.values()
    return result, state.estimates


@pytest.mark.parametrize("reports", Reports)
@pytest.mark.parametrize("load_s", [1e-6, 8e-6])
def test_host_memory_and_its_speed_are_learned_whatever_the_engine_reports(reports, load_s):
    fleet = [Hardware(kv_tokens=150_000, host_tokens=900_000, load_s=load_s, reports=reports)] * 2
    result, estimates = learned(long_chats(), fleet)
    assert result.cached > contest(FLOOR, long_chats(), fleet).cached - 0.02
    assert estimates.hits.rates[:2] == [1, 1]
    token_s = estimates.hits.load_work.value * estimates.work_s * BYTES_PER_TOKEN
    assert token_s == pytest.approx(load_s, rel=0.3, abs=1e-6)


@pytest.mark.parametrize("reports", Reports)
def test_the_lack_of_host_memory_is_learned_whatever_the_engine_reports(reports):
    _, estimates = learned(long_chats(), [Hardware(kv_tokens=150_000, reports=reports)] * 2)
    assert estimates.hits.rates[0] > 0.9 and estimates.hits.rates[1] < 0.2
    assert estimates.hits.accuracy is None if reports is Reports.NOTHING else estimates.hits.accuracy > 0.9


def test_an_engine_preempts_when_its_answers_outgrow_its_memory():
    fleet = [Hardware(kv_tokens=5000)]
    replay = Replay(router := ROUTERS["round-robin"](fleet), fleet)
    requests = replay.run([[Turn(0, chain([0], user), 600, 2000)] for user in range(4)])
    assert all(each.first_token_at < 1 and each.done_at < math.inf for each in requests)
    (engine,) = router.engines
    assert engine.counters.preemptions > 0
    assert (engine.counters.prompt_tokens, engine.free_tokens) == (2400, 5000)


def test_the_floor_is_what_a_lone_user_meets():
    workload, fleet = long_chats()[:1], [Hardware()]
    alone, floor = (contest(name, workload, fleet) for name in ("round-robin", FLOOR))
    assert alone.cached == floor.cached
    assert alone.mean_first_token_s == pytest.approx(floor.mean_first_token_s + 2 * HOP_S)


def simulate(*arguments):
    return CliRunner().invoke(command.simulate, list(map(str, arguments)), catch_exceptions=False)


def test_the_report_has_every_router():
    output = simulate("--requests", 40).output
    assert (*ROUTERS, FLOOR) == command.ROUTERS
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


@pytest.mark.parametrize("length", ["1100.0", '"1100"'])
def test_a_count_may_be_written_as_exports_of_tables_write_it(tmp_path, length):
    (trace := tmp_path / "trace").write_text(ROWS[0].replace("1100", length))
    assert read_trace(trace)[0][0].input_length == 1100


def test_a_trace_may_be_utf_16(tmp_path):
    (trace := tmp_path / "trace").write_text("\r\n".join(ROWS), "utf-16")
    assert len(read_trace(trace)[0]) == len(ROWS)


@pytest.mark.parametrize("after", ["", "\n", "\0\0\0"])
def test_a_torn_row_costs_only_itself_wherever_it_was_cut(tmp_path, after):
    trace = tmp_path / "trace"
    for cut in range(1, len(ROWS[1])):
        for later in ([], ROWS[2:4]):
            trace.write_text(f"{ROWS[0]}\n{ROWS[1][:cut]}{after}" + "\n".join(later))
            torn = []
            times = [row.timestamp for row in read_trace(trace, torn.append)[0]]
            assert (times, torn) == ([0, 200, 300] if later else [0], [2])
    assert "cut short are left out: 1, from line 2" in simulate(trace).stderr


def trace_of(path, lengths, ids_of):
    rows = (
        {"timestamp": 1000 * n, "input_length": length, "output_length": 5} | ids_of(n, length)
        for n, length in enumerate(lengths)
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("size", [1, 16, 48, 64, 512, 1024])
@pytest.mark.parametrize("whole", [math.floor, math.ceil])
def test_the_size_of_a_block_is_found_from_the_lengths(tmp_path, size, whole):
    lengths = [300 + 37 * n for n in range(200)]
    trace = trace_of(tmp_path / "trace", lengths, lambda _, length: {"hash_ids": [0] * whole(length / size)})
    assert block_tokens_of(read_trace(trace)[0]) == size


@pytest.mark.parametrize("length", [1024, 4096])
def test_small_blocks_give_the_share_that_is_really_shared(tmp_path, length):
    def ids_of(number, _):
        return {
            "hash_ids": [i if i < length // 128 else 1000 * (number + 1) + i for i in range(length // 16)]
        }

    result = simulate(trace_of(tmp_path / "trace", [length] * 50, ids_of), "--replicas", 1, "--json")

    cached = [figures["cached"] for figures in json.loads(result.stdout).values()]
    assert cached == pytest.approx([0.125 * 49 / 50] * len(command.ROUTERS), abs=0.001)


def test_ids_that_fit_no_size_need_the_flag(tmp_path):
    trace = trace_of(tmp_path / "trace", range(200, 4000, 200), lambda *_: {"hash_ids": list(range(8))})
    assert "give --block-tokens" in simulate(trace).stderr
    assert simulate(trace, "--block-tokens", 16).exit_code == 0


def test_a_trace_without_ids_is_replayed_with_nothing_cached(tmp_path):
    trace = trace_of(tmp_path / "trace", [2000] * 20, lambda *_: {})
    assert json.loads(simulate(trace, "--json").stdout)["capq"]["cached"] == 0


@pytest.mark.parametrize("is_folder", [True, False])
def test_wekas_sessions_are_read_as_published(tmp_path, is_folder):
    requests = [
        {"t": 0, "type": "s", "in": 1024, "out": 5, "hash_ids": [*range(16)]},
        {"t": 1, "type": "subagent", "requests": []},
        {
            "t": 9,
            "type": "n",
            "in": 2048,
            "out": 5,
            "hash_ids": [*range(12), *range(20, 40)],
            "think_time": 2,
        },
        {"t": 12, "type": "n", "in": 200_000, "out": 5, "hash_ids": []},
    ]
    session = {"id": "a", "block_size": 64, "requests": requests}
    (tmp_path / "a.json").write_text(json.dumps(session, indent=1 if is_folder else None))
    trace = tmp_path if is_folder else tmp_path / "a.json"
    figures = json.loads(simulate(trace, "--json", "--users", 2, "--turns", 4, "--stock").output)
    assert figures["capq"]["cached"] == pytest.approx(512 / 3072, abs=0.001)


def test_a_folder_without_sessions_is_named(tmp_path):
    assert "no .json file" in simulate(tmp_path).output
    (tmp_path / "a.json").write_text("[]")
    assert "a.json is not one of WEKA's sessions" in simulate(tmp_path).output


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
        (ROWS[0].encode() + b"\n\n{]}", "line 3"),
        (ROWS[0].replace("1100", "-1").encode(), "line 1: Expected `int` >= 0"),
        (b'{"timestamp": 0}', "input_length"),
        (
            b"timestamp,input_length,output_length\n0,1300,200",
            "not a JSON object; a trace has",
        ),
        (json.dumps(json.loads(ROWS[0]), indent=2).encode(), "one JSON object on each line"),
        (f"[{','.join(ROWS)}]".encode(), "Mooncake's format"),
        (gzip.compress("\n".join(ROWS).encode(), mtime=0)[:-20], "ended before"),
    ],
    ids=["empty", "malformed", "negative", "missing", "csv", "indented", "array", "cut-gzip"],
)
def test_a_bad_trace_is_named(tmp_path, content, complaint):
    (trace := tmp_path / "trace").write_bytes(content)
    result = simulate(trace)
    assert result.exit_code == 1 and complaint in result.output


@pytest.mark.parametrize("flag", ["--rate=nan", "--hardware=gpus=2", "--hardware=step_s=0", "--replicas=0"])
def test_a_bad_flag_is_refused(flag):
    assert simulate(flag).exit_code == 2


def timed_trace(path, per_second, start_s=0, gap_s=0.1):
    """The times are text and the newest comes first, as in LMBench's trace."""
    times = (str(round((start_s + gap_s * n) * per_second, 3)) for n in reversed(range(len(ROWS))))
    path.write_text("\n".join(json.dumps(json.loads(ROWS[0]) | {"timestamp": each}) for each in times))
    return path


@pytest.mark.parametrize(
    ("unit", "name", "per_second"),
    [("s", "seconds", 1), ("us", "microseconds", 1e6), ("ns", "nanoseconds", 1e9)],
)
def test_a_trace_in_another_unit_is_replayed_rightly_or_its_unit_is_asked_for(
    tmp_path, unit, name, per_second
):
    def figures(result):
        return json.loads(result.stdout)["round-robin"]

    flags = "--json", "--router", "round-robin", "--replicas", 1, "--hardware", "prefill_s=1e-3"
    wanted = pytest.approx(figures(simulate(timed_trace(tmp_path / "ms", 1000), *flags)), rel=1e-3)
    dated = simulate(timed_trace(tmp_path / "dates", per_second, start_s=1_753_780_607), *flags)
    from_zero = timed_trace(tmp_path / "from zero", per_second)

    assert figures(dated) == wanted and f"read as {name}" in dated.stderr
    assert (refused := simulate(from_zero, *flags)).exit_code == 1 and "--time-unit" in refused.stderr
    assert figures(simulate(from_zero, *flags, "--time-unit", unit)) == wanted


def test_a_slow_trace_in_seconds_is_told_how_it_was_read(tmp_path):
    result = simulate(timed_trace(tmp_path / "trace", 1, gap_s=5), "--json", "--router", "capq")
    assert "read as milliseconds, which gives a request every 0.005 s" in result.stderr
