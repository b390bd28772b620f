import itertools

import pytest

from capq.broker.store.database import Database
from testbed.outside.postgres import Postgres


@pytest.fixture(scope="session")
def cluster():
    with Postgres() as postgres:
        yield postgres


@pytest.fixture
def postgres(cluster):
    yield cluster
    cluster.tidy()


@pytest.fixture(params=["sqlite", "postgres"])
def new_place(request, tmp_path):
    """Makes an empty store's place. A test that takes it runs on both databases."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database
    numbers = itertools.count()
    return lambda: str(tmp_path / f"store-{next(numbers)}.db")


@pytest.fixture
def place(new_place):
    return new_place()


@pytest.fixture
def database(place):
    database = Database(place)
    yield database
    database.close()
