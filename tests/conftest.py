import pytest
from hypothesis import HealthCheck, settings

from tests.support import RedisCluster, RedisServer, SentinelSet

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def _shared_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis(_shared_redis):
    """An empty server that other tests use too, so it must not be broken."""
    _shared_redis.flush()
    return _shared_redis


@pytest.fixture
def own_redis():
    """A fresh server that the test may break."""
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def _shared_cluster():
    with RedisCluster() as servers:
        yield servers


@pytest.fixture
def cluster(_shared_cluster):
    """An empty cluster that other tests use too. Its slots may be moved, but its nodes not broken."""
    _shared_cluster.flush()
    return _shared_cluster


@pytest.fixture
def sentinel():
    """A fresh Sentinel set that the test may break."""
    with SentinelSet() as servers:
        yield servers
