"""Ends a batch. Each step can be repeated, by any worker and by two at once."""

from __future__ import annotations

from collections.abc import Iterator
from time import time

from capq.batches import claims, results
from capq.batches.layout import FILE, Batch, File, Plan, Progress, Result, mark_of, new_id, pack, path_of
from capq.batches.parts import PartWriter
from capq.batches.prepare import plan_of
from capq.batches.store import BatchStore, BatchStoreError

_UNRUN = {
    "expired": ("batch_expired", "the batch expired before this request had an answer"),
    "cancelled": ("batch_cancelled", "the batch was cancelled before this request had an answer"),
}


def write_files(store: BatchStore, batch: Batch, reached: Progress, status: str) -> Progress:
    """Writes each line into one of two files, which nobody sees yet, and gives the end that names them."""
    end = Progress(reached_at=reached.reached_at, problems=reached.problems if status == "failed" else [])
    # A batch that has ended before its turn has no plan yet, and its lines must be listed all the same.
    if not end.problems and isinstance(plan := plan_of(store, batch, 1), Plan):
        end.model, end.total = plan.model, len(plan.order)
        ids = [new_id(FILE, mark_of(batch.id)) for _ in range(2)]
        folders = [f"contents/{path_of(batch.tenant, each)}" for each in ids]
        output, errors = (PartWriter(store, each) for each in folders)
        try:
            for result in _all_results(store, batch, plan, status):
                end.count(result)
                (output if result.is_served else errors).write(result.text)
            end.output_file = _closed(batch, ids[0], output, "output")
            end.error_file = _closed(batch, ids[1], errors, "error")
        except BatchStoreError:
            for folder in folders:  # On a full disk, they would take the room that the next try needs.
                store.clear(folder)
            raise
    end.enter(status)
    return end


def wind_up(store: BatchStore, batch: Batch, end: Progress) -> Progress:
    """Makes `end` final unless the batch has one, and gives the one that counts."""
    key = f"ends/{batch.path}"
    if not store.create(key, pack(end)):
        if other := store.load(key, Progress):
            end = other  # Its own files have no record, so `tidy` removes them.
        else:
            store.put(key, pack(end))
    for file in filter(None, (end.output_file, end.error_file)):
        store.put(f"files/{path_of(batch.tenant, file.id)}", pack(file))
    store.delete(f"open/{batch.path}/{claims.OPEN}")
    return end


def _all_results(store: BatchStore, batch: Batch, plan: Plan, status: str) -> Iterator[Result]:
    left = dict(enumerate(plan.custom_ids))
    for result in results.saved(store, batch):
        del left[result.index]
        yield result
    code, message = _UNRUN.get(status, ("result_lost", "the store has lost this request's result"))
    for index, custom_id in left.items():
        yield results.unanswered(batch, index, custom_id, code, message)


def _closed(batch: Batch, file_id: str, writer: PartWriter, kind: str) -> File | None:
    writer.close()
    now, name = int(time()), f"{batch.id}_{kind}.jsonl"
    file = File(file_id, writer.size, name, "batch_output", now, now + batch.output_kept_s)
    return file if file.size else None
