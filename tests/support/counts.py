from .waiting import eventually


def total(cache, name):
    """One statistic, over all the functions and rules of a cache."""
    return sum(getattr(loader, name) for loader in cache.stats().loaders.values())


async def waiting(cache, count):
    """Until at least so many wait for a load, of this process or of another."""
    await eventually(lambda: total(cache, "waiters") >= count)
