"""Stacks with tenants, and what their tests share."""

import signal

from testbed.waiting import eventually

_COUNTS = ("requests", "prompt_tokens", "output_tokens")


def key(tenant):
    return f"MARKER-key-of-{tenant}"


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


def signed(tenant, **headers):
    """The headers of a tenant's request. Others are named as in `x_capq_priority="low"`."""
    return bearer(key(tenant)) | {name.replace("_", "-"): value for name, value in headers.items()}


def with_keys(**tenants):
    return {name: {"keys": [key(name)], **settings} for name, settings in tenants.items()}


async def start(lab, *, frontends=0, settings=None, **config):
    """Starts `capq serve`, or a broker with that many frontends, from a whole configuration."""
    lab.configure(**config)
    return await lab.stack_before(
        lab.fleet, "--config", lab.config_file, frontends=frontends, settings=settings
    )


async def reload(process, expecting="Reloaded"):
    earlier = process.log.count(expecting)
    process.signal(signal.SIGHUP)
    await process.until_logged(expecting, times=earlier + 1)


async def status_of(stack, tenant):
    return next(each for each in (await stack.broker.status()).tenants if each.name == tenant)


async def usage_of(stack, tenant):
    """Its requests, prompt tokens and output tokens."""
    lines = (await status_of(stack, tenant)).usage
    return tuple(sum(getattr(line, name) for line in lines) for name in _COUNTS)


async def until_usage(stack, tenant, *counts):
    __tracebackhide__ = True
    await eventually(lambda: usage_of(stack, tenant), equals=counts)
