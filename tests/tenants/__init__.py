"""Keys, rates, fairness and usage, and the walls between tenants."""
