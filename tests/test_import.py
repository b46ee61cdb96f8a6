"""What an import loads, and that nothing is left for the first request, which would block on it."""

import subprocess
import sys
import textwrap

LIBRARIES = {"backports", "bitarray", "hiredis", "mmh3", "msgspec", "redis", "typing_extensions"}
ON_DEMAND = ("asyncguard._cli", "asyncguard._http", "asyncguard._metrics", "asyncguard._sql.watch")


def printed_by(source, *args):
    command = [sys.executable, "-c", textwrap.dedent(source), *args]
    return set(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split())


def test_an_import_loads_only_what_every_cache_needs():
    """redis-py itself loads OpenTelemetry and more, where those are installed."""
    loaded = printed_by("""
        import sys, redis.asyncio
        before = set(sys.modules)
        import asyncguard
        print(*set(sys.modules) - before)
    """)
    # Those with an underscore are the interpreter's own.
    packages = {name.partition(".")[0] for name in loaded if not name.startswith("_")}
    assert packages - sys.stdlib_module_names - LIBRARIES == {"asyncguard"}
    assert [name for name in loaded if name.startswith(ON_DEMAND)] == []


def test_the_first_calls_import_nothing(redis):
    source = """
        import asyncio, sys
        from asyncguard import Cache, CacheMiddleware, Rule

        cache = Cache(sys.argv[1], redis_timeout=10)
        ids = cache.bloom("ids", capacity=10)

        @cache.cached(key="essay:{id}", ttl=60, bloom=ids)
        async def essay(id: int) -> str | None:
            return "word " * 1000

        async def page(scope, receive, send):
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": (await essay(1)).encode()})

        site = CacheMiddleware(page, cache, [Rule("/", ttl=60)])
        scope = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": []}

        async def main():
            before, sent = set(sys.modules), asyncio.Queue()
            assert await ids.rebuild([1])
            for _ in range(2):
                await site(dict(scope), asyncio.Event().wait, sent.put)
            assert await essay.invalidate(1)
            assert [loader.loads for loader in cache.stats().loaders.values()] == [1, 1]
            print(*set(sys.modules) - before)

        asyncio.run(main())
    """
    assert printed_by(source, redis.url) == set()
