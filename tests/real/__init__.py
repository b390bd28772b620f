"""capq with the real programs that its users put around it. These tests assert on counts, never on speed."""
