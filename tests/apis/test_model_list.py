"""The list of models has what each SDK needs."""

import anthropic
import httpx2
import pytest

pytestmark = pytest.mark.anyio

CARDS = [{"id": "dated", "created": 86400}, {"id": "org/named", "display_name": "Named", "created": "soon"}]


async def test_anthropics_sdk_finds_every_field_and_others_get_the_engines_own(lab):
    stack = await lab.stack([await lab.replica(models=CARDS)])
    async with httpx2.AsyncClient(trust_env=False) as http:
        sdk = anthropic.AsyncAnthropic(base_url=stack.frontend.url, api_key="none", http_client=http)
        models = [model async for model in sdk.models.list()]
        assert await sdk.models.retrieve("org/named") == models[1]

    assert [(each.type, each.display_name, each.created_at.isoformat()) for each in models] == [
        ("model", "dated", "1970-01-02T00:00:00+00:00"),
        ("model", "Named", "1970-01-01T00:00:00+00:00"),
    ]
    assert (await stack.client().get("/v1/models")).json == {"object": "list", "data": CARDS}
