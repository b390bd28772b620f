"""Measurements of speed, memory and placement. docs/benchmarks.md says how to run each."""
