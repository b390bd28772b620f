"""The broker's core and a worker's session without processes, on a clock that the test moves."""
