"""Tenants' rates and budgets, and models' prices. The broker applies them, or a worker that is alone."""
