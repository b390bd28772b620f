"""Requests whose prompt is computed on one replica and whose answer on another."""
