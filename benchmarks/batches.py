"""The largest batch, beside a stream: `python -m benchmarks.batches`.

It uploads 50,000 lines in 200 MB, runs them on a replica that answers at once, and downloads the input again.
A stall is the longest time that one event of the stream took from the replica to its client.
"""

import asyncio
import gc
import tempfile
from pathlib import Path

import click

from testbed.lab import Lab
from testbed.large_batch import run_large_batch

MB = 1_000_000
MOST_DATA = 600 * MB  # Most of it is the stacks of threads, which are hardly used.


async def measure(lines, line_bytes):
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        try:
            return await run_large_batch(lab, lines, line_bytes, timeout=1800, most_data=MOST_DATA)
        finally:
            await lab.close()


@click.command()
@click.option("--lines", default=50_000)
@click.option("--line-bytes", default=4050)
@click.option("--cap", default=256, help="The memory in MB that neither capq nor its helper may pass.")
def main(lines, line_bytes, cap):
    gc.disable()  # A collection in this process would pass for a stall of capq.
    seen = asyncio.run(measure(lines, line_bytes))
    click.echo(f"{lines:,} lines, {seen.size / MB:.0f} MB, in {seen.took_s:.0f} s")
    click.echo(f"capq serve: {seen.memory_before / MB:.0f} MB before, {seen.worker_peak / MB:.0f} MB at most")
    click.echo(f"Its helper: {seen.helper_peak / MB:.0f} MB at most")
    click.echo(f"Longest stall of {seen.events:,} events: {seen.longest_gap_s * 1000:.0f} ms")
    if max(seen.worker_peak, seen.helper_peak) > cap * MB:
        raise click.ClickException(f"the memory has passed {cap} MB")


if __name__ == "__main__":
    main()
