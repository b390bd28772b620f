"""What keeps the store right when workers race, die, or leave things behind."""

import json
import shutil
from time import time
from types import SimpleNamespace

import pytest

from capq.apis.errors import HttpError
from capq.batches import claims, finalize, results, tidy
from capq.batches.api import mark_of_store
from capq.batches.layout import BATCH, FILE, Batch, File, Progress, new_id, pack, path_of
from capq.batches.parts import PartWriter, read
from capq.batches.prepare import prepare
from capq.batches.shelf import Shelf
from capq.batches.store import BatchStore, BatchStoreError
from capq.config.frontend import Batches
from testbed.batches import jsonl, line
from testbed.prompts import CHAT

MARK = "0123abcd"


@pytest.fixture
def shelf(tmp_path):
    return Shelf(BatchStore(tmp_path), MARK, "team", Batches(open_batches=1))


def add_file(shelf, kept_s=60):
    name = new_id(FILE, MARK)
    writer = PartWriter(shelf.store, f"contents/{path_of('team', name)}")
    writer.write(jsonl(map(line, range(3))))
    writer.close()
    shelf.add_file(File(name, writer.size, "a", "batch", 0, int(time()) + kept_s))
    return name


def add_batch(shelf):
    batch = Batch(new_id(BATCH, MARK), "team", "", "", CHAT, add_file(shelf), "24h", 0, 0, 60, None)
    shelf.add_batch(batch)
    return batch


def test_one_worker_gets_each_claim_and_the_former_learns_that_it_has_lost(shelf):
    store, path = shelf.store, add_batch(shelf).path

    assert [bool(claims.take(store, path, epoch)) for epoch in (1, 1, 2)] == [True, False, True]
    assert [bool(claims.renew(store, path, epoch, b"")) for epoch in (1, 2)] == [False, True]


def test_two_workers_that_both_ran_and_ended_a_batch_leave_each_line_once(shelf, monkeypatch):
    store, batch = shelf.store, add_batch(shelf)
    prepare(store, batch, 1)
    for name, indexes in {"1-1": (0, 1), "2-1": (1,)}.items():
        segment = [results.answered(batch, index, str(index), 200, b"{}") for index in indexes]
        store.put(f"work/{batch.path}/results/{name}", pack(segment))
    assert [list(each) for each in prepare(store, batch, 1).left] == [[2]]

    ends = [finalize.write_files(store, batch, Progress(), status) for status in ("expired", "cancelled")]
    assert [finalize.wind_up(store, batch, end) for end in ends] == [ends[0]] * 2
    monkeypatch.setattr(tidy, "ABANDONED_S", 0)
    tidy.tidy(store)

    assert shelf.batch(batch.id)["request_counts"] == {"total": 3, "completed": 2, "failed": 1}
    output = shelf.file(ends[0].output_file.id)
    assert read(store, f"contents/{path_of('team', output.id)}", 0, output.size).count(b"\n") == 2
    assert (len(store.under("contents")), store.under("work"), store.under("open")) == (3, {}, {})


def test_an_expired_file_is_hidden_and_then_removed_and_an_open_batch_is_left_alone(shelf):
    store, batch, expired = shelf.store, add_batch(shelf), add_file(shelf, kept_s=-1)
    prepare(store, batch, 1)

    with pytest.raises(HttpError, match="no such file"):
        shelf.file(expired)
    tidy.tidy(store)

    assert [len(store.under(folder)) for folder in ("files", "contents", "work", "open")] == [1, 1, 2, 1]


def test_a_tenant_has_only_so_many_open_batches(shelf):
    add_batch(shelf)

    with pytest.raises(HttpError, match="open_batches"):
        add_batch(shelf)


def test_a_batch_that_expires_before_its_turn_lists_its_lines(shelf):
    end = finalize.write_files(shelf.store, add_batch(shelf), Progress(), "expired")

    assert (end.total, end.failed, end.error_file is not None) == (3, 3, True)


def test_an_end_that_fills_the_disk_gives_its_room_back(shelf, monkeypatch):
    store, batch, put = shelf.store, add_batch(shelf), shelf.store.put
    prepare(store, batch, 1)
    before = store.under("contents")

    def fill(key, data):
        put(key, data)
        raise BatchStoreError("No space left on device")

    monkeypatch.setattr(store, "put", fill)
    with pytest.raises(BatchStoreError):
        finalize.write_files(store, batch, Progress(), "cancelled")

    assert store.under("contents") == before


def test_uploads_leave_some_of_the_disk_free(shelf, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1000, free=150))

    shelf.check_room(50)
    with pytest.raises(HttpError, match="nearly full"):
        shelf.check_room(51)


def test_a_file_from_after_the_run_dir_was_deleted_outlives_a_restart(tmp_path):
    place = tmp_path / "run/batches"
    store = BatchStore(place)
    store.put("mark", MARK.encode())
    shutil.rmtree(place.parent)
    shelf = Shelf(store, MARK, "team", Batches())

    shelf.check_room(0)
    name = add_file(shelf)

    assert Shelf(BatchStore(place), mark_of_store(BatchStore(place)), "team", Batches()).file(name).id == name
    assert place.parent.stat().st_mode & 0o077 == place.stat().st_mode & 0o077 == 0


def test_a_bad_byte_in_an_answer_leaves_the_file_readable(shelf):
    result = results.answered(add_batch(shelf), 0, "a", 200, b'{"text": "\xe2\x82"}')

    assert json.loads(result.text)["response"]["body"] == {"text": "\ufffd"}
