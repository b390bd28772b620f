"""How far each batch has come, by the word of the worker that runs it."""

from __future__ import annotations

from collections import deque

from msgspec import Struct

from capq.protocol.messages import BatchProgress

MAX_BATCHES = 1000
MAX_TEXT_LENGTH = 128
KEPT_S = 15.0  # After its last report. A batch that has ended sends no more.
MARK_S = 5.0
MARKS = 24  # The pace is that of the last two minutes, since it follows what others leave.


class BatchView(Struct, frozen=True, gc=False):
    """How far one batch has come. Its fields are named as in broker.proto."""

    id: str
    tenant: str
    status: str
    total: int
    completed: int
    failed: int
    ends_in_s: float | None


class _Batch:
    def __init__(self) -> None:
        self.progress = BatchProgress()
        self.heard_at = 0.0
        self._marks: deque[tuple[float, int]] = deque(maxlen=MARKS)  # Times, and the lines done by each.

    def note(self, progress: BatchProgress, now: float) -> None:
        done, marks = _done(progress), self._marks
        # A worker that takes a batch over may start from fewer lines, and checking a file does none.
        if done < _done(self.progress) or progress.status != self.progress.status:
            marks.clear()
        if not marks or now - marks[-1][0] >= MARK_S:
            marks.append((now, done))
        self.progress, self.heard_at = progress, now

    def view(self, now: float) -> BatchView:
        its, (since, done_then) = self.progress, self._marks[0]
        ends_in_s, gained = None, _done(its) - done_then
        if its.status == "in_progress" and gained > 0 and now > since:
            ends_in_s = max(0, its.total - _done(its)) * (now - since) / gained
        return BatchView(its.id, its.tenant, its.status, its.total, its.completed, its.failed, ends_in_s)


class BatchViews:
    """Keeps the latest report of each batch for a short while, and estimates when the batch will end."""

    def __init__(self) -> None:
        self._batches: dict[tuple[str, str], _Batch] = {}  # By tenant and id, the first to be heard of first.
        self._swept_at = 0.0

    def note(self, told: BatchProgress, now: float) -> None:
        if now - self._swept_at >= MARK_S:
            self._batches, self._swept_at = self._current(now), now
        name, tenant, status = (text[:MAX_TEXT_LENGTH] for text in (told.id, told.tenant, told.status))
        if (tenant, name) in self._batches or len(self._batches) < MAX_BATCHES:
            progress = BatchProgress(name, tenant, status, told.total, told.completed, told.failed)
            self._batches.setdefault((tenant, name), _Batch()).note(progress, now)

    def listed(self, now: float) -> list[BatchView]:
        return [each.view(now) for each in self._current(now).values()]

    def _current(self, now: float) -> dict[tuple[str, str], _Batch]:
        return {key: each for key, each in self._batches.items() if now - each.heard_at < KEPT_S}


def _done(progress: BatchProgress) -> int:
    return progress.completed + progress.failed
