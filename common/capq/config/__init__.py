"""Settings: their schema, and how a file, variables and flags become one checked `Config`."""
