"""Settings that change under traffic, by a reload or by a command."""
