import argparse

from benchmarks import broker_scale
from benchmarks.broker_scale import core, process

PARTS = {"core": core.main, "process": process.main}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=broker_scale.__doc__.splitlines()[0])
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    for part in [only] if only else PARTS:
        PARTS[part]()
