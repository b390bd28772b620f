from hypothesis import HealthCheck, settings

_UNHURRIED = {"deadline": None, "database": None, "suppress_health_check": [HealthCheck.too_slow]}

settings.register_profile("quick", max_examples=40, derandomize=True, **_UNHURRIED)
settings.register_profile("medium", max_examples=400, derandomize=False, **_UNHURRIED)
settings.register_profile("long", max_examples=50_000, derandomize=False, **_UNHURRIED)
settings.load_profile("quick")
