"""Tenants' limits over all frontends, in accounts.py, and their usage until it is stored, in usage.py."""
