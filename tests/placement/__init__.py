"""Which replica of a pool gets a request."""
