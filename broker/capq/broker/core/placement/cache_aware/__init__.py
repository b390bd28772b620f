"""The cache-aware rule: choose.py takes the cheapest of costs.py, unless holding.py says to wait."""
