"""`capq simulate`, which compares routers on a trace in virtual time."""

from __future__ import annotations

import dataclasses
import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from capq.sim.hardware import Hardware
    from capq.sim.score import LatencyTarget, Score
    from capq.sim.trace import RequestRow
    from capq.sim.workload import Workload

ROUTERS = ("capq", "round-robin", "least-loaded", "sglang", "dynamo", "lmetric", "llm-d", "floor")
SYNTHETIC_CHATS_PER_S = 12.0
SYNTHETIC_CHATS_PER_MODEL_S = 1 / 12
USUAL_GAPS_MS = 50, 10_000  # With such gaps between requests, no other unit than milliseconds is likely.


class _Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return number if number == number else self.fail("nan is not a number.", param, ctx)


_option = partial(click.option, show_default=True)
_SECONDS = _Number(0, 1e6, min_open=True)
_COUNT = click.IntRange(1, 10**9)
_SIZE = click.IntRange(0, 10**9)
_COST_S = _Number(1e-15, 1e3)


@click.command()
@click.argument("trace", required=False, type=click.Path(exists=True, path_type=Path))
@_option("--replicas", type=click.IntRange(1, 1024), default=8, help="The size of the fleet.")
@_option(
    "--size-for",
    type=_Number(0, 100, min_open=True),
    metavar="PERCENT",
    help="Find the fewest replicas that keep this share of requests on target.",
)
@_option(
    "--first-token",
    type=_SECONDS,
    metavar="SECONDS",
    help="The target for the first token. Default: 2, or 10 with --devices.",
)
@_option("--next-token", type=_SECONDS, default=0.1, metavar="SECONDS", help="The target for each later one.")
@_option("--rate", type=_Number(0.001, 1e6), default=1.0, help="Requests arrive this many times as fast.")
@_option("--requests", type=click.IntRange(1), help="Replay only the first so many.")
@_option("--users", type=click.IntRange(1, 100_000), default=40, help="For a trace of whole conversations.")
@_option("--turns", type=click.IntRange(1, 100_000), default=30, help="How many each of those users sends.")
@_option(
    "--block-tokens",
    type=_COUNT,
    help="The tokens that one of the trace's ids stands for. Default: what its lengths show.",
)
@_option(
    "--time-unit",
    type=click.Choice(["s", "ms", "us", "ns"]),
    help="Of the trace's timestamps. Default: what dates show, and else ms.",
)
@_option(
    "--hardware",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="A size or a cost of the engine model, with a key from the list above.",
)
@_option("--stock", is_flag=True, help="capq is told no capacity, and `usage` has no cached tokens.")
@_option("--router", "routers", type=click.Choice(ROUTERS), multiple=True, help="Default: all.")
@_option("--splits", is_flag=True, help="Compare mixed replicas with separate ones for prefill and decode.")
@_option("--devices", is_flag=True, help="Find how few GPUs many models need, if they take turns.")
@_option("--models", type=click.IntRange(2, 500), default=24, help="With --devices and no trace.")
@_option("--per-gpu", type=click.IntRange(1, 500), default=8, help="The sleepers that a GPU's host holds.")
@_option("--json", "as_json", is_flag=True, help="Print JSON.")
def simulate(
    trace: Path | None,
    replicas: int,
    size_for: float | None,
    first_token: float | None,
    next_token: float,
    rate: float,
    requests: int | None,
    users: int,
    turns: int,
    block_tokens: int | None,
    time_unit: str | None,
    settings: tuple[str, ...],
    stock: bool,
    routers: tuple[str, ...],
    splits: bool,
    devices: bool,
    models: int,
    per_gpu: int,
    as_json: bool,
) -> None:
    """Replay a trace through capq's broker and other routers' rules.

    TRACE is a Mooncake trace or one that capq recorded, or a folder of WEKA's sessions; without it,
    synthetic chats. Time is virtual, and the engines are a model whose default costs are fitted to
    published timings of an 8B model on one H100.

    \b
    The keys of --hardware, with their defaults:
      kv_tokens    450000   the size of the KV cache
      host_tokens  0        the size of a second cache, in host memory
      max_seqs     128      the most running requests
      step_tokens  8192     the most tokens in one step of the engine
      step_s       0.0064   seconds for each step
      prefill_s    2.4e-5   seconds for each uncached token of a prompt
      attention_s  8.5e-10  more for that token, for each token before it
      kv_read_s    4.4e-8   seconds in each step, for each token of context
      load_s       3e-6     seconds to load a token from host memory, or
                            to transfer it with --splits
      wake_s       3        seconds to wake, with --devices
      sleep_s      1        seconds to fall asleep, with --devices

    \b
    What the rules of --router choose:
      round-robin   the next replica in turn
      least-loaded  the fewest open requests
      sglang        the longest cached match, unless loads differ much
      dynamo        the smallest sum of prefill and running context
      lmetric       the smallest product of prefill and requests
      llm-d         a match of 80%, or else the fewest uncached tokens
    """
    from rich.console import Console
    from rich.progress import Progress

    from capq.sim import report
    from capq.sim.contest import FLOOR, contest
    from capq.sim.score import LatencyTarget
    from capq.sim.sizing import fewest_replicas
    from capq.sim.synthetic import bursts, chats
    from capq.sim.workload import first_requests

    if splits and (routers or size_for):
        raise click.UsageError("--splits runs only capq on one fleet, so it takes no --router or --size-for.")
    if devices and (routers or splits):
        raise click.UsageError("--devices has rules of its own, so it takes no --router or --splits.")
    first_token = first_token or (10.0 if devices else 2.0)
    hardware, target = _hardware(settings, is_stock=stock), LatencyTarget(first_token, next_token)
    if trace:
        workload, block_tokens = _replay_of(trace, rate, users, turns, block_tokens, time_unit)
        hardware = dataclasses.replace(hardware, block_tokens=block_tokens)
    elif devices:
        workload = bursts(models, per_second=SYNTHETIC_CHATS_PER_MODEL_S * models * rate)
    else:
        workload = chats(800, per_second=SYNTHETIC_CHATS_PER_S * rate)
    workload = first_requests(workload, requests)
    if devices:
        source = "" if trace else "synthetic "
        _size_gpus(workload, hardware, per_gpu, target, (size_for or 90) / 100, source, as_json=as_json)
        return
    if splits:
        _compare_splits(workload, [hardware] * replicas, target, as_json=as_json)
        return
    names, total = dict.fromkeys(routers or ROUTERS), sum(map(len, workload))
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("")

        def run(name: str, count: int) -> Score:
            progress.reset(task, total=total, description=f"{name}, {count} replicas")
            return contest(name, workload, [hardware] * count, target, partial(progress.advance, task))

        sizings = {}
        if size_for:
            sized = (name for name in names if name != FLOOR)
            sizings = {name: fewest_replicas(partial(run, name), size_for / 100, replicas) for name in sized}
        scores = {
            name: sizings[name].tried[replicas] if name in sizings else run(name, replicas) for name in names
        }

    if as_json:
        needed = {name: {"replicas_needed": sizing.replicas} for name, sizing in sizings.items()}
        figures = {name: {**score.figures(), **needed.get(name, {})} for name, score in scores.items()}
        click.echo(json.dumps(figures, indent=2))
        return
    console = Console(highlight=False)
    console.print(
        f"{total:,} requests on {replicas} modelled replicas, beside other routers' published rules."
    )
    console.print(f"On target: the first token in {first_token:g} s, then {next_token:g} s for each.")
    if FLOOR in names:
        console.print("The floor has each request run alone, with one cache for the whole fleet.")
    console.print(report.score_table(scores), report.first_token_plot(scores))
    if size_for and sizings:
        console.print("", report.sizing_plot(sizings, size_for / 100))


def _compare_splits(
    workload: Workload, fleet: list[Hardware], target: LatencyTarget, *, as_json: bool
) -> None:
    from rich.console import Console
    from rich.progress import track

    from capq.sim.report import split_table
    from capq.sim.split import score_split, splits_of

    errors, scores = Console(stderr=True), {}
    for count in track(splits_of(len(fleet)), console=errors, transient=True, disable=not errors.is_terminal):
        name = f"{count}+{len(fleet) - count}" if count else "mixed"
        scores[name] = score_split(count, workload, fleet, target)
    if as_json:
        click.echo(json.dumps({name: score.figures() for name, score in scores.items()}, indent=2))
        return
    console = Console(highlight=False)
    console.print(f"{sum(map(len, workload)):,} requests on {len(fleet)} modelled replicas.")
    console.print(
        "The longest gap is the longest pause between two tokens of one answer.", split_table(scores)
    )


def _size_gpus(
    workload: Workload,
    hardware: Hardware,
    per_gpu: int,
    target: LatencyTarget,
    share: float,
    source: str,
    *,
    as_json: bool,
) -> None:
    from rich.console import Console

    from capq.sim import report
    from capq.sim.swapping import fewest_gpus, models_of

    models = models_of(workload)
    if len(models) < 2 or "" in models:
        raise click.UsageError("--devices needs a trace of several models, with a `model` in each row.")
    with Console(stderr=True).status("Trying fleets of several sizes"):
        gpus, scores, sizings = fewest_gpus(workload, hardware, per_gpu, target, share)
    if as_json:
        figures = {name: {**s.figures(), "gpus_needed": sizings[name].replicas} for name, s in scores.items()}
        click.echo(json.dumps(figures, indent=2))
        return
    console = Console(highlight=False)
    console.print(f"{sum(map(len, workload)):,} {source}requests for {len(models)} models, on modelled GPUs.")
    console.print(f"Each GPU has up to {per_gpu} of them, and a wake takes {hardware.wake_s:g} s.")
    console.print(f"On target: the first token in {target.first_token_s:g} s.", "", sep="\n")
    console.print(report.sizing_plot(sizings, share, "GPUs"))
    console.print(f"\nOn {gpus} GPUs, beside a GPU for each model:", report.score_table(scores))


def _hardware(settings: tuple[str, ...], *, is_stock: bool) -> Hardware:
    from capq.sim.hardware import Hardware, Reports

    values = dataclasses.asdict(Hardware())
    del values["block_tokens"], values["reports"]  # They have flags of their own.
    for setting in settings:
        key, _, text = setting.partition("=")
        if key not in values:
            raise click.BadParameter(f"{key!r} is not one of {', '.join(values)}.", param_hint="--hardware")
        allowed: Any = _SIZE if key == "host_tokens" else _COUNT if isinstance(values[key], int) else _COST_S
        try:
            values[key] = allowed.convert(text, None, None)
        except click.BadParameter as error:
            raise click.BadParameter(f"{key}: {error.message}", param_hint="--hardware") from None
    return Hardware(**values, reports=Reports.COUNTERS if is_stock else Reports.USAGE)


def _replay_of(
    trace: Path, rate: float, users: int, turns: int, block_tokens: int | None, time_unit: str | None
) -> tuple[Workload, int]:
    """Makes a trace's workload, and gives the size of its blocks."""
    from capq.sim.trace import TraceError, block_tokens_of, closed_loop, open_loop, read_trace
    from capq.sim.workload import BLOCK_TOKENS

    torn: list[int] = []
    try:
        rows, sessions = read_trace(trace, torn.append)
        if rows:
            rate *= _speed_in(time_unit, rows)
        size = block_tokens or block_tokens_of(rows)
    except TraceError as error:
        raise click.ClickException(str(error)) from None
    if torn:
        click.echo(f"Rows that were cut short are left out: {len(torn)}, from line {torn[0]}.", err=True)
    if size != BLOCK_TOKENS and not block_tokens:
        click.echo(f"By the prompts' lengths, each id stands for {size} tokens.", err=True)
    if rows:
        return open_loop(rows, rate, size), size
    if rate != 1:
        raise click.UsageError(f"{trace} has whole conversations, so its load is set by --users, not --rate.")
    return closed_loop(sessions, users, turns, size), size


def _speed_in(given_unit: str | None, rows: list[RequestRow]) -> float:
    """Gives the rate at which timestamps play as milliseconds do. It names a unit that is in any doubt."""
    from capq.sim.trace import PER_SECOND, UNIT_NAMES, mean_gap, time_unit_of

    unit, gap = given_unit or time_unit_of(rows), mean_gap(rows)
    if gap and not (given_unit or (unit == "ms" and USUAL_GAPS_MS[0] <= gap <= USUAL_GAPS_MS[1])):
        reading = f"{UNIT_NAMES[unit]}, which gives a request every {gap / PER_SECOND[unit]:.3g} s"
        click.echo(f"The timestamps are read as {reading}. --time-unit sets another unit.", err=True)
    return PER_SECOND[unit] / PER_SECOND["ms"]
