"""The API as the SDK calls it, for two tenants."""

import asyncio
import json
import os
import stat
from pathlib import Path

import openai
import pytest

from capq.batches.parts import PART_BYTES
from testbed.batches import Batches, jsonl, line
from testbed.prompts import CHAT, COMPLETIONS, RESPONSES, chat, prose
from testbed.replica import MODEL
from testbed.tenants import key, signed, start, until_usage, with_keys
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

SETTINGS = {"serve": "always", "stored_size": "40MiB", "open_batches": 4}
FORM = {"content-type": "multipart/form-data; boundary=x"}
FILE_PART = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    tenants = with_keys(
        team={}, other={}, pager={}, payer={}, hoarder={}, poor={"budget": {"tokens": 1, "per": "month"}}
    )
    tenants |= with_keys(narrow={"max_concurrent": 2})
    pools = {"gpus": {"replicas": [await shared_lab.replica()], "capacity": 8}}
    frontend = {"batches": SETTINGS | {"store": str(shared_lab.directory / "kept")}}
    return await start(shared_lab, pools=pools, tenants=tenants, frontend=frontend)


@pytest.fixture
async def sdk_of(stack):
    made = []
    yield lambda tenant: made.append(Batches(stack.frontend, key(tenant))) or made[-1]
    for each in made:
        await each.close()


@pytest.fixture
def sdk(sdk_of):
    return sdk_of("team")


def stored(stack):
    """Lists what the store has. Unlike `rglob`, `os.walk` passes over a folder that goes meanwhile."""
    found = os.walk(stack.lab.directory / "kept/batches")
    return [Path(folder, name) for folder, folders, files in found for name in (*folders, *files)]


async def test_a_batch_runs_as_its_tenant_and_gives_each_line_once(stack, sdk_of):
    sdk = sdk_of("payer")
    lines = [line(n, chat(f"MARKER {n}", stream=True, stream_options={})) for n in range(100)]
    expiry = {"anchor": "created_at", "seconds": 3600}
    batch = await sdk.submit(lines, metadata={"job": "nightly"}, output_expires_after=expiry)
    assert batch.status == "validating"

    results = await sdk.assert_all_served(batch, 100)

    batch, response = await sdk.ended(batch), results["7"]["response"]
    assert openai.types.Batch.model_validate(batch.to_dict()).metadata == {"job": "nightly"}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert (batch.model, response["status_code"], response["body"]["object"]) == (
        MODEL,
        200,
        "chat.completion",
    )
    assert not any("stream" in call.json for call in stack.replica.arrivals)
    await until_usage(stack, "payer", 100, batch.usage.input_tokens, batch.usage.output_tokens)
    output = await sdk.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 3600)
    assert "MARKER" not in stack.frontend.process.log
    await eventually(lambda: not [each for each in stored(stack) if each.name in ("work", "open")])
    assert {stat.S_IMODE(each.stat().st_mode) for each in stored(stack)} == {0o600, 0o700}


async def test_the_other_endpoints(stack, sdk):
    answer = json.dumps({"usage": {"input_tokens": 3, "output_tokens": 2}}, indent=2).encode()
    stack.replica.script = lambda call: call.reply(200, answer, {"content-type": "application/json"})
    bodies = {COMPLETIONS: {"prompt": "a"}, RESPONSES: {"input": "a", "background": True}}
    bodies["/v1/embeddings"] = {"input": "a"}

    batches = [await sdk.submit([line(0, {"model": MODEL} | body, url)], url) for url, body in bodies.items()]

    for batch in batches:
        await sdk.assert_all_served(batch, 1)
        assert (await sdk.ended(batch)).usage.total_tokens == 5
    assert not any("background" in call.json for call in stack.replica.arrivals)


async def test_a_file_of_several_parts_comes_back_as_it_was(stack, sdk, protocol):
    content = prose(2 * PART_BYTES + 5).encode()
    purpose = b'\r\n--x\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--x--\r\n'
    client = stack.client(protocol)

    file = (
        await client.post(FILE_PART + content + purpose, path="/v1/files", headers=signed("team") | FORM)
    ).json

    assert (await client.get(f"/v1/files/{file['id']}/content", headers=signed("team"))).body == content
    assert (await sdk.files.retrieve(file["id"])).bytes == len(content)
    assert (await sdk.files.delete(file["id"])).deleted
    assert not [each for each in stored(stack) if each.name == file["id"]]


async def test_lists_come_in_pages(sdk_of):
    sdk = sdk_of("pager")
    ids = [
        (await sdk.upload(b"", expires_after={"anchor": "created_at", "seconds": 3600})).id for _ in range(5)
    ]
    batches = [
        await sdk.batches.create(input_file_id=e, endpoint=CHAT, completion_window="24h") for e in ids[:3]
    ]

    assert [each.id async for each in sdk.files.list(limit=2)] == ids[::-1]
    assert [each.id async for each in sdk.files.list(limit=2, order="asc", purpose="batch")] == ids
    assert (await sdk.files.list(purpose="batch_output")).data == []
    assert [each.id async for each in sdk.batches.list(limit=2)] == [each.id for each in batches[::-1]]
    assert [(await sdk.ended(each)).errors.data[0].code for each in batches] == ["empty_file"] * 3


async def test_a_tenant_sees_only_its_own_and_a_bad_line_is_named(stack, sdk, sdk_of):
    other, batch = sdk_of("other"), await sdk.submit(jsonl([line(0)]) + b"\n{oops\n" + jsonl([line(0)]))
    file_id = batch.input_file_id

    for call in (
        other.files.retrieve(file_id),
        other.files.content(file_id),
        other.files.delete(file_id),
        other.batches.retrieve(batch.id),
        other.batches.cancel(batch.id),
        other.batches.create(input_file_id=file_id, endpoint=CHAT, completion_window="24h"),
        sdk.batches.create(input_file_id="../../mark", endpoint=CHAT, completion_window="24h"),
    ):
        with pytest.raises(openai.NotFoundError):
            await call
    assert (await other.files.list()).data == (await other.batches.list()).data == []
    assert (await stack.client().get("/v1/files")).status == 401
    batch = await sdk.ended(batch)
    problems = [(each.line, each.code) for each in batch.errors.data]
    assert (batch.status, problems) == ("failed", [(3, "invalid_json_line"), (4, "duplicate_custom_id")])
    assert stack.replica.arrivals == []


async def test_only_a_lines_own_fault_sends_it_to_the_error_file(stack, sdk_of):
    sdk, scripts = sdk_of("narrow"), {"bad": [400], "busy": [429, 503], "flaky": [500]}

    def script(call):
        statuses = scripts.get(call.json["messages"][0]["content"])
        call.reply(statuses.pop(), {"error": {"message": "no"}}) if statuses else call.answer()

    stack.replica.script = script
    lines = [line(name, chat(name)) for name in (*scripts, *map(str, range(20)))]

    batch = await sdk.ended(await sdk.submit(lines))

    errors = {
        name: each["response"]["status_code"]
        for name, each in (await sdk.results(batch.error_file_id)).items()
    }
    assert errors == {"bad": 400}
    assert len(await sdk.results(batch.output_file_id)) == batch.request_counts.completed == 22


async def test_a_spent_budget_fails_lines(stack, sdk_of):
    sdk = sdk_of("poor")
    await stack.client().post(chat(), headers=signed("poor"))

    batch = await sdk.ended(await sdk.submit([line(0)]))

    (result,) = (await sdk.results(batch.error_file_id)).values()
    assert result["response"]["body"]["error"]["code"] == "insufficient_quota"


@pytest.mark.parametrize("end", ["cancelled", "expired"])
async def test_a_batch_that_ends_early_keeps_its_answers_and_lists_the_rest(stack, sdk, end):
    stack.replica.hold()
    batch = await sdk.submit(
        [line(n) for n in range(200)], completion_window="5s" if end == "expired" else "24h"
    )
    (await stack.replica.next_call()).answer()
    await sdk.files.delete(batch.input_file_id)
    await sdk.until_completed(batch, 1)
    assert (await stack.broker.status()).pools[0].waiting <= 32

    if end == "cancelled":
        assert (await sdk.batches.cancel(batch.id)).status == "cancelling"
    batch = await sdk.ended(batch)

    output, errors = await sdk.results(batch.output_file_id), await sdk.results(batch.error_file_id)
    assert (batch.status, len(output), len(output | errors), len(errors)) == (end, 1, 200, 199)
    assert {each["error"]["code"] for each in errors.values()} == {f"batch_{end}"}


@pytest.mark.parametrize(("length", "code"), [(201 << 20, "file_too_large"), (41 << 20, "stored_size")])
async def test_an_upload_past_a_limit_is_refused_before_its_body(stack, length, code):
    headers = signed("hoarder", content_length=str(length)) | FORM
    reader, writer = await asyncio.open_connection(*stack.frontend.url.removeprefix("http://").split(":"))
    lines = [
        "POST /v1/files HTTP/1.1",
        "host: capq",
        *(f"{name}: {value}" for name, value in headers.items()),
    ]
    writer.write("\r\n".join([*lines, "", ""]).encode())

    answer = await reader.read()

    writer.close()
    assert answer.startswith(b"HTTP/1.1 413") and code.encode() in answer


async def test_a_short_upload_past_the_limit_is_refused_and_leaves_nothing(stack, sdk_of):
    sdk = sdk_of("hoarder")
    large = await sdk.upload(b"a" * (39 << 20))
    before = {each for each in stored(stack) if "contents" in each.parts}

    with pytest.raises(openai.APIStatusError, match="stored_size"):
        await sdk.upload(b"a" * (2 << 20))

    await eventually(lambda: {each for each in stored(stack) if "contents" in each.parts}, equals=before)
    await sdk.files.delete(large.id)


async def test_bad_requests_say_what_is_wrong_and_leave_nothing(stack, sdk):
    file = await sdk.upload([line(0)])
    asked = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
    before = {each for each in stored(stack) if "contents" in each.parts}

    for field, value in {"endpoint": "/v1/x", "completion_window": "soon", "metadata": {"a": 1}}.items():
        with pytest.raises(openai.BadRequestError, match=field):
            await sdk.batches.create(**asked | {field: value})
    with pytest.raises(openai.BadRequestError, match="purpose"):
        await sdk.files.create(file=b"a", purpose="fine-tune")
    for body in (b"junk", FILE_PART + b"a" * (PART_BYTES + 1000)):
        assert (
            await stack.client().post(body, path="/v1/files", headers=signed("team") | FORM)
        ).status == 400

    await eventually(lambda: {each for each in stored(stack) if "contents" in each.parts}, equals=before)
