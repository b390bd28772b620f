"""Probes, and how a replica is judged up or down."""
