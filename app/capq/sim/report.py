"""Scores as tables and plots for a terminal."""

from __future__ import annotations

import math
from collections.abc import Mapping

from rich import box
from rich.bar import Bar
from rich.table import Table
from rich.text import Text

from capq.sim.score import Score
from capq.sim.sizing import Sizing
from capq.sim.split import SplitScore

PLOT_WIDTH = 60
_BANDS = ((0.5, "█"), (0.9, "▒"), (0.99, "─"))


def score_table(scores: Mapping[str, Score]) -> Table:
    table = Table("router", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("on target", "cached", "first token\nmean", "median", "p99", "finish\nmean"):
        table.add_column(heading, justify="right")
    for name, score in scores.items():
        times_s = score.mean_first_token_s, score.first_token_s(0.5), score.first_token_s(0.99)
        cells = [f"{seconds:.2f} s" for seconds in (*times_s, score.mean_finish_s)]
        table.add_row(name, f"{score.on_target:.1%}", f"{score.cached:.1%}", *cells, style=_style(name))
    return table


def split_table(scores: Mapping[str, SplitScore]) -> Table:
    table = Table("prefill\n+decode", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("on target", "first token\nmean", "p99", "longest gap\nmedian", "p99", "finish\nmean"):
        table.add_column(heading, justify="right")
    for name, split in scores.items():
        score, gaps_s = split.score, (split.gap_s(0.5), split.gap_s(0.99))
        times_s = score.mean_first_token_s, score.first_token_s(0.99), *gaps_s, score.mean_finish_s
        table.add_row(name, f"{score.on_target:.1%}", *(f"{seconds:.2f} s" for seconds in times_s))
    return table


def first_token_plot(scores: Mapping[str, Score]) -> Table:
    """Draws a bar for each router, on a logarithmic axis of whole decades."""
    low = math.floor(math.log10(min(score.first_token_s(0.5) for score in scores.values()) / 1.5))
    high = math.ceil(math.log10(max(score.first_token_s(0.99) for score in scores.values())))

    def column(seconds: float) -> int:
        return round((math.log10(seconds) - low) / (high - low) * (PLOT_WIDTH - 1))

    plot = _plot("Time to first token: █ median, ▒ p90, ─ p99")
    for name, score in scores.items():
        bar = ""
        for quantile, mark in _BANDS:
            bar = bar.ljust(column(score.first_token_s(quantile)) + 1, mark)
        plot.add_row(name, bar, style=_style(name))
    axis = ""
    for power in range(low, high):
        axis = axis.ljust(column(10.0**power)) + f"╵{10.0**power:g} s"
    plot.add_row("", Text(axis, style="dim"))
    return plot


def sizing_plot(sizings: Mapping[str, Sizing], share: float, what: str = "Replicas") -> Table:
    plot = _plot(f"{what} needed for {share * 100:g}% of requests on target")
    most = max(sizing.replicas or 0 for sizing in sizings.values())
    for name, sizing in sizings.items():
        if replicas := sizing.replicas:
            bar = Bar(most, 0, replicas, width=PLOT_WIDTH * 2 // 3)
            plot.add_row(name, str(replicas), bar, style=_style(name))
        else:
            tried, score = max(sizing.tried.items())
            plot.add_row(name, "-", f"out of reach: {score.on_target:.1%} with {tried}", style=_style(name))
    return plot


def _plot(title: str) -> Table:
    return Table(title=title, title_justify="left", box=None, show_header=False, min_width=PLOT_WIDTH)


def _style(name: str) -> str:
    return "bold cyan" if name == "capq" else ""
