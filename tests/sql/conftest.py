import pytest

from asyncguard import Cache
from tests.support.postgres_server import PostgresServer


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
async def cache(redis):
    async with Cache(redis.url) as cache:
        yield cache
