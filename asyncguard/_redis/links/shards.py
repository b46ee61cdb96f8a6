"""Finds out whether one address hides several shards, before a caller's command has to."""

from asyncguard._redis import script
from asyncguard._redis.client.connections import Connections
from asyncguard._redis.client.pipeline import Pipeline
from asyncguard._redis.names import Names


def look_for_shards(connections: Connections, names: Names) -> None:
    """Send a script that spans slots. A pipeline that is refused for that tells those that follow it."""
    if connections.address.kind == "single":
        pipeline = Pipeline(connections.loop)
        for key in (names.write_test, names.prefix + "{shard-test}"):
            pipeline.run_once(script.DELETE, key)
        connections.submit(pipeline)
