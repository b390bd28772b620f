"""The store and what rests on it, on real processes: usage, reports, budgets, run-time keys and JWTs."""
