"""Timed runs of real capq processes through faults and overload. Run each from the top of the clone:

python -m benchmarks.resilience.distance
python -m benchmarks.resilience.failover
python -m benchmarks.resilience.outages
python -m benchmarks.resilience.overload
python -m benchmarks.resilience.resuming
python -m benchmarks.resilience.soak
python -m benchmarks.resilience.templates FOLDER
"""
