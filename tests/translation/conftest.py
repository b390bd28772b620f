"""One stack for each module, with a server and a provider, and the official SDKs to ask it through."""

import pytest

from testbed.replica import MODEL
from tests.translation.clients import KEY, MessagesClient, ResponsesClient


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    lab = shared_lab
    server, provider = await lab.replicas(2)
    own, hosted = {"pool": "gpus", "model": MODEL}, {"pool": "cloud"}
    lab.configure(
        pools={"gpus": {"replicas": [server]}, "cloud": {"replicas": [provider], "provider": True}},
        # What a provider lacks is remembered for each model, so a test starts afresh with a new name.
        models={
            "home": {"targets": [own, hosted]},
            "abroad-*": {"targets": [hosted, own]},
            "hosted-*": {"targets": [hosted]},
        },
        tenants={"team": {"keys": [KEY], "pools": ["gpus", "cloud"]}},
    )
    return await lab.stack_before([server], "--config", lab.config_file)


@pytest.fixture
def server(stack):
    return stack.lab.fleet[0]


@pytest.fixture
def provider(stack):
    return stack.lab.fleet[1]


@pytest.fixture(params=["streamed", "whole"])
def streams(request):
    return request.param == "streamed"


@pytest.fixture
async def messages(stack, streams):
    async with MessagesClient(stack.frontend.url, streams) as client:
        yield client


@pytest.fixture
async def responses(stack, streams):
    async with ResponsesClient(stack.frontend.url, streams) as client:
        yield client


@pytest.fixture(params=[MessagesClient, ResponsesClient], ids=["messages", "responses"])
async def sdk(request, stack, streams):
    async with request.param(stack.frontend.url, streams) as client:
        yield client
