"""`capq batch`, against a real frontend."""

import json
import re
import shlex
import signal

import pytest
from click.testing import CliRunner

from capq.cli import batch_files, main
from capq.cli.batch_api import LineCounts, LineFault, LineFaults, RemoteBatch
from capq.cli.batch_progress import ProgressDisplay
from testbed.prompts import chat
from testbed.sockets import ReservedPort
from testbed.tenants import start
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

CHAT = "/v1/chat/completions"
KEY = "sk-the-key-of-the-lab-0123456789"
SERVED = {"frontend.batches.serve": "always"}  # The mock is no engine that capq knows.


def line(name, url=CHAT):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": chat() | {"user": name}})


def saved(folder, *lines):
    """Writes a file as Notepad would."""
    path = folder / "in.jsonl"
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    return path


def ids_in(path):
    return sorted(json.loads(each)["custom_id"] for each in path.read_text().splitlines())


def refuse_the_bad_one(call):
    if call.json["user"] == "bad":
        return call.reply(400, {"error": {"message": "too long\x1b[2J"}})
    return call.answer()


async def test_a_run_saves_its_results_and_names_bad_lines(lab, tmp_path):
    replica = await lab.replica()
    replica.script = refuse_the_bad_one
    stack = await start(
        lab, settings=SERVED, pools={"default": {"replicas": [replica]}}, tenants={"lab": {"keys": [KEY]}}
    )
    frontend = stack.frontend

    async def batch(*arguments, key=KEY):
        process = lab.spawn("batch", *arguments, env={"OPENAI_BASE_URL": frontend.url, "OPENAI_API_KEY": key})
        code = await process.exit_code()
        assert key not in process.output + process.log
        return code, process.output, process.log

    source = saved(tmp_path, line("a"), "", line("bad"), line("b"))
    output, errors = tmp_path / "in.output.jsonl", tmp_path / "in.errors.jsonl"
    code, out, log = await batch("run", source)
    assert (code, ids_in(output), ids_in(errors)) == (3, ["a", "b"], ["bad"]), log
    assert "2 of 3 lines answered, 1 failed" in out
    assert r"line 3 (bad): status 400: too long\x1b[2J" in log

    code, _, log = await batch("run", saved(tmp_path, line("a", "/v1/oops"), line("b"), line("c")), "--force")
    assert (code, ids_in(output)) == (4, ["a", "b"]), "a refused file replaces nothing"
    assert "line 1: " in log

    code, out, _ = await batch("run", saved(tmp_path, line("c")), "--force", "--json")
    assert (code, ids_in(output), errors.exists()) == (0, ["c"], False)
    assert json.loads(out).items() >= {"status": "completed", "output_path": str(output)}.items()
    assert json.loads(out)["id"] in (await batch("list"))[1]

    code, _, log = await batch("list", key="sk-a-wrong-one")
    assert (code, "OPENAI_API_KEY" in log) == (1, True)


async def test_an_interrupted_run_says_how_to_attach_and_that_outlasts_an_outage(lab, tmp_path):
    stack = await lab.stack(settings=SERVED)
    relay = await lab.relay(stack.frontend.url.removeprefix("http://"))
    stack.replica.hold()
    first = lab.spawn("batch", "run", saved(tmp_path, line("a"), line("b")), "--url", relay.address)
    await first.until_logged("has begun")
    first.signal(signal.SIGINT)
    assert await first.exit_code() == 130
    attach, cancel = (shlex.split(each) for each in re.findall(r": +capq (.*)", first.log))

    second = lab.spawn(*attach)
    await second.until_logged("In progress: 0 of 2 lines")
    (shown,) = await eventually(lambda: batches_of(stack))
    assert shown.id == attach[2]
    relay.drop(and_refuse=True)
    await second.until_logged("Trying again")
    stack.replica.release()
    relay.resume()
    assert (await second.exit_code(), ids_in(tmp_path / "in.output.jsonl")) == (0, ["a", "b"])

    stack.replica.hold()
    third = lab.spawn("batch", "run", tmp_path / "in.jsonl", "-o", tmp_path / "o", "--url", relay.address)
    await third.until_logged("has begun")
    cancel[2] = re.search(r"Batch (\S+) has begun", third.log)[1]
    assert "cancel" in await lab.run(*cancel)
    assert await third.exit_code() == 4


async def batches_of(stack):
    return list((await stack.broker.status()).batches)


@pytest.mark.parametrize(
    ("text", "flags", "code", "words"),
    [
        ("\n\nnot JSON\n", [], 4, "line 3 is not a JSON object"),
        ("", [], 4, "it is empty"),
        (line("a"), ["-o", "old"], 2, "old exists"),
        (line("a"), ["--errors", "old"], 2, "old exists"),
        (line("a"), ["-o", "in.jsonl", "--force"], 2, "need a file each"),
        (line("a"), ["-o", "-"], 2, "not a plain file"),
        (line("a"), ["-o", "none/out"], 2, "Cannot write in none"),
        (line("a"), ["--url", f"http://me:{KEY}@127.0.0.1"], 2, "without a login"),
        (line("a"), ["--api-key", f"{KEY}\nx"], 2, "--api-key"),
        (line("a"), [], 1, "Name the frontend with --url"),
    ],
)
def test_a_mistake_is_named_before_any_upload(text, flags, code, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text(text)
    (tmp_path / "old").write_text("precious")
    port = ReservedPort()
    done = CliRunner().invoke(main, ["batch", "run", "in.jsonl", "--url", port.address, *flags])
    port.close()

    assert (done.exit_code, words in done.output, KEY in done.output) == (code, True, False), done.output
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.jsonl", "old"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_is_read_however_it_was_saved(encoding, newline, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_bytes(newline.join([line("a"), "café", line("b")]).encode(encoding))

    assert batch_files.endpoint_of(source) == CHAT
    assert batch_files.line_numbers(source, ["a", "b"]) == {"a": 1, "b": 3}


def test_a_huge_line_is_not_held_and_counts_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_files, "MAX_LINE_LENGTH", 500)
    source = saved(tmp_path, line("a" * 2000), line("b"))

    assert batch_files.line_numbers(source, ["b"]) == {"b": 2}


def test_a_terminal_gets_a_bar_with_an_estimate(monkeypatch, capsys):
    for name, value in (("FORCE_COLOR", "1"), ("TERM", "xterm"), ("COLUMNS", "100")):
        monkeypatch.setenv(name, value)
    with ProgressDisplay() as display:
        for done in (100, 200, 300):
            display.show(RemoteBatch("b", "in_progress", request_counts=LineCounts(1000, done)))

    assert re.search(r"━.*In progress: 300 of 1,000 lines, about \d+ s left", capsys.readouterr().err)


def test_what_holds_an_open_batch_up_is_said_once(capsys):
    batch = RemoteBatch("b", "validating", errors=LineFaults([LineFault("no helper")]))
    with ProgressDisplay() as display:
        display.show(batch)
        display.show(batch)

    assert capsys.readouterr().err.count("Warning: no helper") == 1
