"""Runs each benchmark at its smallest size, so that none breaks unseen. No test here judges a figure."""
