"""Finds what is left to do of a batch. The first time, it checks the input and makes the plan."""

from __future__ import annotations

import io
from array import array
from itertools import groupby, pairwise
from typing import NamedTuple

import msgspec

from capq.apis.parsing import BodyQuery, summarize
from capq.batches import results
from capq.batches.layout import Batch, File, Plan, Problem, Progress, pack, path_of
from capq.batches.order import Line, order
from capq.batches.parts import PART_BYTES, PartReader, PartWriter
from capq.batches.reading import requests_in
from capq.batches.store import BatchStore

MAX_PROBLEMS = 100


class WorkLeft(NamedTuple):
    progress: Progress  # Its counts are those of the saved results.
    left: list[array[int]]  # For each model, the indexes of its lines that have no result. Both are in order.
    offsets: array[int]


def prepare(store: BatchStore, batch: Batch, replicas: int) -> WorkLeft:
    if not isinstance(plan := plan_of(store, batch, replicas), Plan):
        return WorkLeft(Progress(problems=plan), [], array("Q"))
    progress, done = Progress(model=plan.model, total=len(plan.order)), set()
    for result in results.saved(store, batch):
        progress.count(result)
        done.add(result.index)
    by_model = groupby((index for index in plan.order if index not in done), _models(store, batch, plan).get)
    return WorkLeft(progress, [array("Q", left) for _, left in by_model], array("Q", plan.offsets))


def plan_of(store: BatchStore, batch: Batch, replicas: int) -> Plan | list[Problem]:
    return store.load(f"work/{batch.path}/plan", Plan) or _make_plan(store, batch, replicas)


def _models(store: BatchStore, batch: Batch, plan: Plan) -> dict[int, str]:
    """Reads each line's model from the copy, unless the plan says that all have the same."""
    if plan.model:
        return {}
    copy = io.BufferedReader(PartReader(store, f"work/{batch.path}/lines", plan.offsets[-1]), PART_BYTES)
    bodies = (copy.read(end - start).partition(b"\n")[2] for start, end in pairwise(plan.offsets))
    return {index: summarize(body, BodyQuery()).model for index, body in enumerate(bodies)}


def _make_plan(store: BatchStore, batch: Batch, replicas: int) -> Plan | list[Problem]:
    """Checks the input, and stores a plan.

    It copies the requests too, so that each can be read by itself, and the input may be deleted.
    """
    path = path_of(batch.tenant, batch.input_file_id)
    if not (file := store.load(f"files/{path}", File)):
        return [
            Problem("missing_file", "the input file was deleted before it was read", param="input_file_id")
        ]
    source = io.BufferedReader(PartReader(store, f"contents/{path}", file.size), PART_BYTES)
    copy, plan = PartWriter(store, f"work/{batch.path}/lines"), Plan([], [0], [], None)
    problems: list[Problem] = []
    lines: list[Line] = []
    for each in requests_in(source, batch.endpoint):
        if isinstance(each, Problem):
            problems.append(each)
            if len(problems) == MAX_PROBLEMS:
                break
        elif not problems:
            copy.write(msgspec.json.encode(each.custom_id) + b"\n" + each.body)
            plan.custom_ids.append(each.custom_id)
            plan.offsets.append(copy.size)
            lines.append((each.model, each.block_hashes))
    if problems or not lines:
        return problems or [Problem("empty_file", "the input file has no request")]
    copy.close()
    models = {model for model, _ in lines}
    plan.order, plan.model = order(lines, replicas), (models.pop() or None) if len(models) == 1 else None
    store.put(f"work/{batch.path}/plan", pack(plan))
    return plan
