"""The commands that run batches through a frontend's Batch API."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from capq.net.addresses import FRONTEND_PORT

if TYPE_CHECKING:
    from capq.cli.batch_api import BatchApi
    from capq.cli.batch_run import BatchRun

LOCAL_URL = f"http://127.0.0.1:{FRONTEND_PORT}/v1"
INTERRUPTED = 130

_Result = TypeVar("_Result")
_Command = Callable[..., None]

_EXIT_CODES = """\b
Exit codes:
  0    every line was answered
  1    the command failed; a batch that had begun goes on
  2    the command was used wrongly
  3    the batch completed, but some lines failed
  4    the file was refused, or the batch expired or was cancelled
  130  interrupted; a batch that had begun goes on
"""


def _frontend_options(command: _Command) -> _Command:
    url = click.option(
        "--url",
        metavar="URL",
        default=LOCAL_URL,
        envvar="OPENAI_BASE_URL",
        show_default=True,
        show_envvar=True,
        help="The frontend.",
    )
    key = click.option(
        "--api-key", metavar="KEY", envvar="OPENAI_API_KEY", show_envvar=True, help="A tenant's key."
    )
    return url(
        key(click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")(command))
    )


def _result_options(stem: str) -> Callable[[_Command], _Command]:
    path = click.Path(dir_okay=False, readable=False, path_type=Path)
    output = click.option(
        "-o", "--output", type=path, help=f"For the answers. [default: {stem}.output.jsonl]"
    )
    errors = click.option("--errors", type=path, help="For the lines that fail. [default: beside the output]")
    force = click.option("--force", is_flag=True, help="Replace those files if they exist.")
    return lambda command: output(errors(force(command)))


@click.group(short_help="Run a file of requests on what the fleet has idle.")
def batch() -> None:
    """Run files of requests on what the fleet has idle, through OpenAI's Batch API."""


@batch.command(epilog=_EXIT_CODES)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@_result_options("NAME")
@_frontend_options
def run(
    file: Path,
    output: Path | None,
    errors: Path | None,
    force: bool,
    url: str,
    api_key: str | None,
    as_json: bool,
) -> None:
    """Upload FILE, wait for its batch, and save the results.

    \b
    FILE, such as NAME.jsonl, has one request on each line, all for one url:
      {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}
    """
    from capq.cli.batch_files import ResultFiles, endpoint_of
    from capq.cli.batch_run import BatchRun

    job = BatchRun(ResultFiles(file, output, errors, force=force), file, as_json=as_json)
    endpoint = endpoint_of(file)
    _see_through(job, url, api_key, lambda api: job.start(api, file, endpoint))


@batch.command(epilog=_EXIT_CODES)
@click.argument("batch_id", metavar="ID")
@_result_options("ID")
@_frontend_options
def attach(
    batch_id: str,
    output: Path | None,
    errors: Path | None,
    force: bool,
    url: str,
    api_key: str | None,
    as_json: bool,
) -> None:
    """Wait for a batch that has begun, and save its results."""
    from capq.cli.batch_files import ResultFiles
    from capq.cli.batch_run import BatchRun

    files = ResultFiles(Path(Path(batch_id).name or "batch"), output, errors, force=force)
    job = BatchRun(files, None, as_json=as_json)
    _see_through(job, url, api_key, lambda api: job.attach(api, batch_id))


@batch.command()
@click.argument("batch_id", metavar="ID")
@_frontend_options
def cancel(batch_id: str, url: str, api_key: str | None, as_json: bool) -> None:
    """Cancel a batch. `attach` then saves what it has answered."""
    from capq.cli.plain_text import printable

    found = _call(url, api_key, lambda api: api.cancel(batch_id))
    click.echo(found.as_json() if as_json else printable(f"Batch {found.id} is {found.state}."))


@batch.command("list")
@click.option("--limit", type=click.IntRange(1, 100), default=20, show_default=True, help="How many to list.")
@_frontend_options
def list_batches(limit: int, url: str, api_key: str | None, as_json: bool) -> None:
    """List your latest batches."""
    from capq.cli.batch_report import listing

    click.echo(listing(_call(url, api_key, lambda api: api.latest(limit)), as_json=as_json))


def _call(url: str, key: str | None, work: Callable[[BatchApi], Coroutine[Any, Any, _Result]]) -> _Result:
    import asyncio

    from capq.cli.batch_api import connected

    async def call() -> _Result:
        async with connected(url, key) as api:
            return await work(api)

    return asyncio.run(call())


def _see_through(
    job: BatchRun, url: str, key: str | None, work: Callable[[BatchApi], Coroutine[Any, Any, int]]
) -> None:
    """Exits with the job's code. If it ends early, says how to go on."""
    try:
        code = _call(url, key, work)
    except click.ClickException as error:
        if job.batch_id:
            raise click.ClickException(f"{error.format_message()}\n{_how_to_go_on(job, url)}") from None
        raise
    except KeyboardInterrupt:
        unsure = "`capq batch list` shows whether the batch had begun."
        advice = f"The batch goes on.\n{_how_to_go_on(job, url)}" if job.batch_id else unsure
        click.echo(f"\nInterrupted. {advice}", err=True)
        code = INTERRUPTED
    click.get_current_context().exit(code)


def _how_to_go_on(job: BatchRun, url: str) -> str:
    from capq.cli.plain_text import printable

    def is_flag(name: str) -> bool:
        return (
            click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
        )

    target = printable(shlex.join([job.batch_id, *["--url", url] * is_flag("url")]))
    target += " --api-key KEY" * is_flag("api_key")
    return (
        f"  To attach again:  capq batch attach {target} {printable(shlex.join(job.files.as_flags()))}\n"
        f"  To cancel it:     capq batch cancel {target}"
    )
