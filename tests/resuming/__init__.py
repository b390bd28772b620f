"""Streams that go on at another replica when theirs is cut."""
