"""Shows how far a batch has come, on standard error: a bar on a terminal, or else a line now and then."""

from __future__ import annotations

import math
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from capq.cli.batch_api import RemoteBatch
from capq.cli.plain_text import printable, rough_duration

LINE_EVERY_S = 30.0
PACE_S = 120.0


class ProgressDisplay:
    def __init__(self) -> None:
        console = self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._has_bar = console.is_interactive
        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=PACE_S,
            disable=not self._has_bar,
        )
        self._task = self._bar.add_task("", total=None)
        self._told_at, self._told_status = -math.inf, ""
        self._told_faults: set[str] = set()

    def __enter__(self) -> ProgressDisplay:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def show(self, batch: RemoteBatch) -> None:
        for fault in batch.errors.data if batch.errors else ():
            if not fault.line and fault.message and fault.message not in self._told_faults:
                self._told_faults.add(fault.message)
                self.say(printable(f"Warning: {fault.message}"))
        counts = batch.counts
        self._bar.update(self._task, total=counts.total or None, completed=counts.done)
        text = printable(batch.state.capitalize())
        text += f": {counts.done:,} of {counts.total:,} lines" * (counts.total > 0)
        text += f", {counts.failed:,} failed" * (counts.failed > 0)
        if batch.status == "in_progress" and (left_s := self._bar.tasks[0].time_remaining):
            text += f", about {rough_duration(left_s)} left"
        self._bar.update(self._task, description=text)
        is_due = batch.status != self._told_status or monotonic() - self._told_at >= LINE_EVERY_S
        if is_due and not self._has_bar:
            self._told_at, self._told_status = monotonic(), batch.status
            self.say(text)
