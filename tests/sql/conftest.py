import pytest

from tests.support.postgres_server import PostgresServer


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
async def cache(on_redis):
    async with on_redis() as cache:
        yield cache
