import itertools
import tempfile
from pathlib import Path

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


@pytest.fixture(scope="module")
def folders():
    """It is deleted after the module, since a test's processes write in it until its lab has closed."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as path:
        yield (Path(path, str(number)) for number in itertools.count())


@pytest.fixture
def folder(folders):
    """A folder whose path is short enough for Unix sockets."""
    path = next(folders)
    path.mkdir(mode=0o700)
    return path
