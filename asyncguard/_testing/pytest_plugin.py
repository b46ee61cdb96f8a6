"""The fixtures. A test that asks for none is left alone."""

from collections.abc import Collection, Generator

import pytest

from asyncguard._testing.isolation import ISOLATION, failing_on_mismatches

_IS_ISOLATED = pytest.StashKey[bool]()


@pytest.fixture
def empty_caches(request: pytest.FixtureRequest) -> None:
    """Every asyncguard cache starts this test empty, and uses no Redis."""
    _isolate(request.config, {*request.fixturenames, "empty_caches"})


@pytest.fixture
def verified_caches(request: pytest.FixtureRequest) -> None:
    """As `empty_caches`, but every hit is loaded again, and one that is outdated fails the test."""
    _isolate(request.config, {*request.fixturenames, "verified_caches"})


@pytest.fixture
def no_filters(request: pytest.FixtureRequest) -> None:
    """As `empty_caches`, but every filter lets every id through, so a test may insert rows by SQL."""
    _isolate(request.config, {*request.fixturenames, "no_filters"})


@pytest.fixture
def no_caching(request: pytest.FixtureRequest) -> None:
    """Every cached function calls its loader, and no cache uses Redis."""
    _isolate(request.config, {"no_caching"})


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    # From here until the next test, so that fixtures of a wider scope, such as a client that runs
    # the app's lifespan, stay off Redis while they start and end.
    _isolate(item.config, getattr(item, "fixturenames", ()))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    with failing_on_mismatches():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown() -> Generator[None, None, None]:
    # What the fixtures have read must not be blamed on the next test.
    with failing_on_mismatches():
        return (yield)


def pytest_unconfigure(config: pytest.Config) -> None:
    _isolate(config, ())


def _isolate(config: pytest.Config, fixtures: Collection[str]) -> None:
    verify, filters = "verified_caches" in fixtures, "no_filters" not in fixtures
    is_isolated = verify or not filters or "empty_caches" in fixtures
    caches = False if "no_caching" in fixtures else True if is_isolated else None
    if caches is not None or config.stash.get(_IS_ISOLATED, False):
        ISOLATION.switch(caches, verify=verify, filters=filters)
    config.stash[_IS_ISOLATED] = caches is not None
