"""What tests and benchmarks stand on: real capq processes, mock replicas and clients, all on loopback.

A test asks a `Lab` for a `Stack`, talks to it through a `Client`, and plays the replicas' part through the
`Call`s that reach them. It waits with `eventually`, never with a guess at how long something takes.
"""
