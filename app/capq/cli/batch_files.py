"""A batch's files on this machine: the input, which is read line by line, and the places for its results."""

from __future__ import annotations

import io
import json
import os
import secrets
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from typing import BinaryIO, TypeVar

import click
import msgspec

MAX_LINE_LENGTH = 32 << 20  # A longer line is passed over here, and left for the frontend to judge.
LINES_SAMPLED = 25

_Shape = TypeVar("_Shape")


class _InputLine(msgspec.Struct):
    url: str = ""
    custom_id: object = None


class UnusableInput(click.ClickException):
    exit_code = 4


def endpoint_of(path: Path) -> str:
    """Finds the `url` that most of the first lines have, so that a wrong first line gets the blame."""
    if not path.is_file():
        raise click.BadParameter("it must be a file, since it is read more than once", param_hint="FILE")
    sample = islice((line.url for _, line in decoded_lines(path, _InputLine) if line.url), LINES_SAMPLED)
    if urls := Counter(sample).most_common(1):
        return urls[0][0]
    first = next((number for number, text in _lines(path) if text.strip()), None)
    cause = (
        f"line {first} is not a JSON object with a `url`, and nor is any other" if first else "it is empty"
    )
    raise UnusableInput(f"{click.format_filename(path)}: {cause}. `capq batch run --help` shows a line.")


def line_numbers(path: Path, custom_ids: Collection[str]) -> dict[str, int]:
    """Finds those ids in an input file. It finds none if the file has gone meanwhile."""
    with suppress(click.FileError):
        ids = ((line.custom_id, number) for number, line in decoded_lines(path, _InputLine))
        found = ((name, number) for name, number in ids if isinstance(name, str) and name in custom_ids)
        return dict(islice(found, len(custom_ids)))
    return {}


def decoded_lines(path: Path, shape: type[_Shape]) -> Iterator[tuple[int, _Shape]]:
    """Yields the lines that have that shape, each with its number."""
    decoder = msgspec.json.Decoder(shape)
    for number, text in _lines(path):
        with suppress(ValueError, RecursionError):
            yield number, decoder.decode(text)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Takes the encodings and line ends that the frontend takes, and leaves bad bytes for it to name."""
    with _file_errors(path), path.open("rb") as file:
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="replace")
        for number in count(1):
            if not (start := text.readline(MAX_LINE_LENGTH)):
                return
            yield number, start.removeprefix("\ufeff")
            while start and not start.endswith("\n"):
                start = text.readline(MAX_LINE_LENGTH)


class ResultFiles:
    """Where the answers and the errors go. It is checked at once, so that no batch runs in vain."""

    def __init__(self, source: Path, output: Path | None, errors: Path | None, *, force: bool) -> None:
        self.output = output or source.with_name(f"{source.stem}.output.jsonl")
        self.errors = errors or self._errors_beside_output()
        self._force = force
        if len({os.path.realpath(each) for each in (source, self.output, self.errors)}) < 3:
            raise click.UsageError("The input, the output and the errors need a file each.")
        for path in (self.output, self.errors):
            with _file_errors(path):
                self._check_usable(path)

    def as_flags(self) -> list[str]:
        errors = ["--errors", str(self.errors)] * (self.errors != self._errors_beside_output())
        return ["-o", str(self.output), *errors, *["--force"] * self._force]

    @contextmanager
    def writing(self, path: Path) -> Iterator[BinaryIO]:
        """Yields a file that gets its name only once it is whole."""
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".capq-{secrets.token_hex(4)}.part")
        with _file_errors(path):
            try:
                with partial.open("xb") as file:
                    yield file
                self._check_free(path, click.ClickException)  # Hours may have passed.
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)

    def clear(self, path: Path) -> None:
        """Removes what --force was to replace, so that an old result cannot pass for this batch's."""
        if self._force:
            with _file_errors(path):
                path.unlink(missing_ok=True)

    def _errors_beside_output(self) -> Path:
        return self.output.with_name(f"{self.output.stem.removesuffix('.output')}.errors.jsonl")

    def _check_usable(self, path: Path) -> None:
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise click.UsageError(f"{click.format_filename(path)} is not a plain file.")
        self._check_free(path, click.UsageError)
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            folder = click.format_filename(path.parent)
            raise click.UsageError(f"Cannot write in {folder}. Name another place with --output.")

    def _check_free(self, path: Path, error: type[click.ClickException]) -> None:
        if path.exists() and not self._force:
            name = click.format_filename(path)
            raise error(
                f"{name} exists. Replace it with --force, or name another with --output and --errors."
            )


@contextmanager
def _file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from None
