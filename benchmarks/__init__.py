"""Measurements of speed, memory and placement. docs/benchmarks.md says how to run each.

They measure what users run, which is the compiled form, unless CAPQ_BUILD is `plain`.
size.py makes them small, which is how the tests run each.
"""

import os
import sys

from scripts import builds

if os.environ.get("CAPQ_BUILD") != "plain":
    builds.use(sys.executable, waits=True)
