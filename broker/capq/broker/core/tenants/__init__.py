"""Each tenant's limits and usage, over all frontends: accounts.py, with the buckets of rates.py."""
