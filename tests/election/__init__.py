"""Standby brokers, and the stores through which they elect a leader."""
