"""What the tests of capq before mock engines and before real ones share."""

from testbed.engines import MODEL
from testbed.prompts import chat
from testbed.replica import Fleet
from testbed.waiting import eventually

KEY = "sk-the-key-of-the-team"
AS_TEAM = {"authorization": f"Bearer {KEY}"}
TENANTS = {"team": {"keys": [KEY]}}
QUICK_PROBES = {"defaults.health.interval": 0.2, "defaults.health.models_interval": 0.5}


def ask(text=None, model=MODEL, **fields):
    return chat(text, model=model, **{"max_tokens": 3} | fields)


async def serve(lab, engines, *arguments, settings=None, **config):
    """Starts `capq serve URL URL`. With `pools` in `config`, only that says which engines it has."""
    if config:
        lab.configure(**config)
        arguments += ("--config", lab.config_file)
    urls = [] if "pools" in config else [engine.url for engine in engines]
    return await lab.stack_before(Fleet(engines), *urls, *arguments, settings=settings)


async def answers(stack, count, body=None, **options):
    """Asks so many times, one after another. `body` may be a function that makes each."""
    client, body = stack.client(), body or ask
    return [await client.post(body() if callable(body) else body, **options) for _ in range(count)]


def outcomes(answers):
    """Gives each pair of a status and a replica that occurs."""
    return {(answer.status, answer.headers.get("x-capq-replica")) for answer in answers}


async def until_told(stack, engine, read, wanted):
    """Waits until `read` finds `wanted` in an engine's status."""

    async def seen():
        return read(await stack.broker.replica(engine))

    await eventually(seen, equals=wanted)
