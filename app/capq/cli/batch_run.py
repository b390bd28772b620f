"""Sees one batch through: starts it or finds it, follows it, and saves its results."""

from __future__ import annotations

import asyncio
from itertools import chain
from pathlib import Path

import click

from capq.cli import batch_report
from capq.cli.batch_api import ENDED, BatchApi, RemoteBatch
from capq.cli.batch_files import ResultFiles
from capq.cli.batch_progress import ProgressDisplay
from capq.cli.plain_text import printable

FIRST_POLL_S, POLL_S = 0.1, 1.0  # A small batch ends at once.
SOME_FAILED, NOT_COMPLETED = 3, 4


class BatchRun:
    """One batch that a command waits for. `start` and `attach` return the command's exit code."""

    def __init__(self, files: ResultFiles, source: Path | None, *, as_json: bool) -> None:
        self.files = files
        self.batch_id = ""  # It is set once the batch is known to exist.
        self._source = source
        self._as_json = as_json

    async def start(self, api: BatchApi, file: Path, endpoint: str) -> int:
        await api.latest(1)  # A wrong URL or key shows before a long upload.
        click.echo(printable(f"Uploading {file} to {api.url}"), err=True)
        batch = await api.create(await api.upload(file), endpoint)
        self.batch_id = batch.id
        click.echo(printable(f"Batch {batch.id} has begun."), err=True)
        return await self._finish(api, batch)

    async def attach(self, api: BatchApi, batch_id: str) -> int:
        batch = await api.get(batch_id)
        self.batch_id = batch.id
        return await self._finish(api, batch)

    async def _finish(self, api: BatchApi, batch: RemoteBatch) -> int:
        with ProgressDisplay() as display:
            api.tell, pause_s = display.say, FIRST_POLL_S
            while batch.status not in ENDED:
                display.show(batch)
                await asyncio.sleep(pause_s)
                batch, pause_s = await api.get(batch.id), min(POLL_S, 2 * pause_s)
        output = await self._save(api, batch, batch.output_file_id, self.files.output)
        errors = await self._save(api, batch, batch.error_file_id, self.files.errors)
        self._report(batch, output, errors)
        if batch.status != "completed":
            return NOT_COMPLETED
        return SOME_FAILED if batch.counts.failed else 0

    async def _save(self, api: BatchApi, batch: RemoteBatch, file_id: str | None, path: Path) -> Path | None:
        if file_id:
            with self.files.writing(path) as file:
                await api.download(file_id, file)
            return path
        if batch.output_file_id or batch.error_file_id:  # One that ran no line replaces nothing.
            self.files.clear(path)
        return None

    def _report(self, batch: RemoteBatch, output: Path | None, errors: Path | None) -> None:
        if self._as_json:
            paths = {"output_path": output, "errors_path": errors}
            click.echo(
                batch.as_json(**{key: path and click.format_filename(path) for key, path in paths.items()})
            )
        else:
            click.echo("\n".join(map(printable, batch_report.summary(batch, output, errors))))
        failed = batch_report.failed_lines(batch, errors, self._source) if errors else ()
        for text in chain(batch_report.refused_lines(batch), failed):
            click.echo(f"  {printable(text)}", err=True)
