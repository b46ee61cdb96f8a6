"""Where Redis is and how to connect, from a URL or from the settings of the user's own client."""

import inspect
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias
from urllib.parse import SplitResult, parse_qsl, urlencode, urlsplit

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.connection import AbstractConnection, Connection, SSLConnection, parse_url
from redis.asyncio.sentinel import SentinelConnectionPool

logger = logging.getLogger("asyncguard")

Node: TypeAlias = tuple[str, int]
Client: TypeAlias = Redis | RedisCluster


class _Url(Protocol):
    """Such as pydantic's `RedisDsn`."""

    @property
    def scheme(self) -> str: ...


class _Secret(Protocol):
    def get_secret_value(self) -> Any: ...


Location: TypeAlias = str | Client | _Url | _Secret

# Everything else (decoding, retries, timeouts, the protocol) is ours to choose.
_KEPT = re.compile(r"db|username|password|credential_provider|client_name|path|socket_keepalive.*|ssl_.*")
# What a pool gives its connections for its own sake, whatever their class.
_OF_THE_POOL = {"connection_class", "connection_pool", "max_connections", "response_callbacks"}
_IGNORED = re.compile(
    r"socket_\w+|retry_on_\w+|encoding\w*|lib_\w+|\w+_responses|max_connections|health_check_interval|timeout"
    r"|protocol|sentinel_(username|password)"
)
_ENCODE = "(percent-encode special characters in a password)"
_SCHEME = re.compile(r"(?:redis|valkey)(?P<tls>s)?(?:\+(?P<kind>cluster|sentinel))?")
_SOCKET_SCHEME = re.compile(r"unix|(redis|valkey)\+(socket|unix)")
_SWITCH = dict.fromkeys(["true", "1", "yes", "on"], True) | dict.fromkeys(["false", "0", "no", "off"], False)
# What may have come along from a shell or an env file.
_DEBRIS = {
    r"[\"'`\u2018\u201c].*": "it is in quotes, which an env file may have kept: remove them",
    r"\$.*|%\w+%|\{\{.*": "it is the name of a variable, which was not expanded",
    r"(export )?\w+=\W?[\w+]+://.*": "it begins with a variable's name and =",
    r"(redis|valkey)-cli .*": "it is a command line",
}
_FORMS = (
    "redis://host:6379/0, rediss://host:6379/0, unix:///path/to/socket, redis+cluster://host:6379"
    " or redis+sentinel://host1:26379,host2:26379/master/0"
)


@dataclass(frozen=True)
class Dialer:
    connection_class: type[AbstractConnection]
    settings: dict[str, Any] = field(repr=False)

    @classmethod
    def like(cls, connection_class: type[AbstractConnection], settings: dict[str, Any]) -> "Dialer":
        return cls(
            connection_class, {name: value for name, value in settings.items() if _KEPT.fullmatch(name)}
        )

    @classmethod
    def of_client(cls, connection_class: type[AbstractConnection], settings: dict[str, Any]) -> "Dialer":
        """With the user's own code too: a function that signs in, and the arguments of a subclass."""
        kept = cls.like(connection_class, settings).settings
        sign_in = settings.get("redis_connect_func")
        # A cluster's own only sends READONLY, for the sake of replicas.
        if sign_in is not None and not isinstance(getattr(sign_in, "__self__", None), RedisCluster):
            kept["redis_connect_func"] = sign_in
        if not _is_from_redis_py(connection_class):
            bases = filter(_is_from_redis_py, connection_class.__mro__)
            usual = _OF_THE_POOL.union(*(inspect.signature(base).parameters for base in bases))
            kept |= {name: settings[name] for name in settings.keys() - usual - {"host", "port"}}
        return cls(connection_class, kept)

    def connection(self, node: Node, **extra: Any) -> AbstractConnection:
        where: dict[str, Any] = {} if "path" in self.settings else {"host": node[0], "port": node[1]}
        return self.connection_class(**self.settings, **where, **extra, protocol=2, socket_timeout=None)


@dataclass
class Sharding:
    """Redis Enterprise looks like one server, until it refuses a script that spans its shards."""

    is_hidden: bool = False  # there are shards behind the one address


@dataclass(frozen=True)
class Address:
    kind: Literal["single", "cluster", "sentinel"]
    dialer: Dialer
    given: Sequence[Node]
    sentinel_dialer: Dialer | None = None
    service: str = ""
    remap: Callable[[Node], Node] | None = None
    # Whom to ask for the primaries, in order: those given and those learnt. Discovery rearranges it.
    seeds: list[Node] = field(default_factory=list, init=False, compare=False)
    sharding: Sharding = field(default_factory=Sharding, init=False, compare=False)

    def __post_init__(self) -> None:
        self.seeds.extend(self.given)

    @property
    def db(self) -> int:
        return int(self.dialer.settings.get("db") or 0)

    def hint(self, error: Exception) -> str:
        """For a server that has never answered. TLS on one side only looks like silence, or a hang-up."""
        text = str(error).lower()
        if issubclass(self.dialer.connection_class, SSLConnection):
            if isinstance(error, TimeoutError) or re.search("wrong.version|record.layer|reset", text):
                return "; if the server does not use TLS, write redis:// and not rediss://"
        elif "path" not in self.dialer.settings and re.search("reset|closed by server|protocol error", text):
            return "; if the server requires TLS, write rediss:// and not redis://"
        return ""

    def __str__(self) -> str:
        """Safe to log: no credentials. It tells one Redis from another, even behind the same sentinels."""
        nodes = self.dialer.settings.get("path") or ",".join(f"{h}:{p}" for h, p in self.given)
        return f"{nodes}/{self.service}" if self.service else nodes


def address_of(redis: object) -> Address:
    redis = _unwrapped(redis)
    if isinstance(redis, str) and redis.strip():
        try:
            return _from_url(redis.strip())
        except ValueError as error:
            raise ValueError(f"the Redis URL is wrong: {error}. Write it as {_FORMS}") from None
    if isinstance(redis, RedisCluster):
        settings = redis.connection_kwargs
        dialer = Dialer.of_client(settings["connection_class"], settings)
        # In use, the manager swaps the nodes that it was given, such as a configuration endpoint, for those
        # that it has found. Not every release of redis-py keeps the former.
        nodes = [*getattr(redis, "startup_nodes", ()), *redis.nodes_manager.startup_nodes.values()]
        seeds = list(dict.fromkeys((node.host, int(node.port)) for node in nodes))
        return Address("cluster", dialer, seeds, remap=redis.nodes_manager.address_remap)
    if isinstance(redis, Redis):
        return _from_client(redis)
    if redis is None or isinstance(redis, str):
        raise ValueError(
            f"redis is {redis!r}: is its environment variable unset? Give a URL such as"
            " redis://localhost:6379/0, or write Cache() for a cache in this process alone"
        )
    kind = f"{type(redis).__module__}.{type(redis).__qualname__}"
    raise TypeError(f"redis must be a URL as a str, or a redis.asyncio client, not {kind}")


def _unwrapped(redis: object) -> object:
    """The text of a secret, or of an object that stands for a URL."""
    if hasattr(redis, "get_secret_value"):
        redis = redis.get_secret_value()
    if isinstance(redis, str | Client):
        return redis
    text = redis.geturl() if hasattr(redis, "geturl") else str(redis)
    return text if re.match(r"[\w+]+://", text) else redis


def _is_from_redis_py(kind: type) -> bool:
    return kind.__module__.startswith("redis.")


def _from_client(client: Redis) -> Address:
    pool = client.connection_pool
    if not isinstance(pool, SentinelConnectionPool):
        settings = pool.connection_kwargs
        node = (settings.get("host", "localhost"), int(settings.get("port", 6379)))
        return Address("single", Dialer.of_client(pool.connection_class, settings), [node])
    if not pool.is_master:
        raise ValueError("the client reads from replicas, but a cache writes: use sentinel.master_for(...)")
    sentinels = [_from_client(sentinel) for sentinel in pool.sentinel_manager.sentinels]
    plain = SSLConnection if issubclass(pool.connection_class, SSLConnection) else Connection
    seeds = [sentinel.given[0] for sentinel in sentinels]
    forced_host = getattr(pool.sentinel_manager, "_force_master_ip", None)
    remap = (lambda node: (forced_host, node[1])) if forced_host else None
    if not _is_from_redis_py(pool.connection_class):
        logger.warning(
            "The cache finds Sentinel's master by itself, and connects without %s."
            " Move what it needs from that class to redis_connect_func or credential_provider",
            pool.connection_class.__qualname__,
        )
    dialer = Dialer.of_client(plain, pool.connection_kwargs)
    return Address("sentinel", dialer, seeds, sentinels[0].dialer, pool.service_name, remap)


def _from_url(url: str) -> Address:
    """In a malformed URL any part may be the password, so errors quote only the name of an option."""
    for pattern, complaint in _DEBRIS.items():
        if re.fullmatch(pattern, url, re.DOTALL):
            raise ValueError(complaint)
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ValueError(f"it cannot be parsed {_ENCODE}") from None
    if _SOCKET_SCHEME.fullmatch(parts.scheme):
        return _from_socket_url(_with_plain_options(parts, has_tls=False))
    scheme = _SCHEME.fullmatch(parts.scheme)
    if scheme is None:
        raise ValueError("its scheme is missing or unknown")
    parts = _with_plain_options(parts, has_tls=bool(scheme["tls"]))
    transport, kind = "rediss" if scheme["tls"] else "redis", scheme["kind"]
    if kind == "sentinel":
        return _from_sentinel_url(transport, parts)
    seeds = _nodes(parts, 6379)
    dialer = _checked_dialer(_tcp_settings(transport, parts, parts.path.strip("/")))
    if kind == "cluster":
        if dialer.settings.get("db"):
            raise ValueError("a cluster has only database 0")
        return Address("cluster", dialer, seeds)
    if len(seeds) > 1:
        raise ValueError("it has several hosts, but no +cluster or +sentinel in its scheme")
    return Address("single", dialer, seeds)


def _with_plain_options(parts: SplitResult, *, has_tls: bool) -> SplitResult:
    """Check the query, and spell it as redis-py does."""
    options = []
    # An @ this late ends a password, and so may whatever follows password=.
    may_quote = "@" not in parts.path + parts.query + parts.fragment
    for name, value in parse_qsl(parts.query, keep_blank_values=True):
        if name in ("ssl", "tls"):
            # Dropped in silence, "?ssl=true" would send the password in clear.
            if _SWITCH.get(value.lower()) is not has_tls:
                raise ValueError(
                    f"{name}= disagrees with the scheme, and is an unknown option there:"
                    " write rediss:// for TLS, and redis:// for none"
                )
        elif name == "ssl_cert_reqs":
            options.append((name, level := value.lower().rpartition("cert_")[2]))  # Celery's CERT_NONE
            if level == "none":  # redis-py 6.0 would still check the name, which Python refuses.
                options.append(("ssl_check_hostname", "false"))
        elif name == "virtual_host":  # Celery's, with redis+socket://
            options.append(("db", value))
        elif _KEPT.fullmatch(name) or _IGNORED.fullmatch(name):
            options.append((name, value))
        else:
            which = repr(name) if may_quote and re.fullmatch(r"[\w.-]+", name) else f"after a ? {_ENCODE}"
            raise ValueError(f"it has an unknown option {which}")
        may_quote = may_quote and "password" not in name
    if parts.fragment:
        raise ValueError(f"it has an unknown option after a # {_ENCODE}")
    return parts._replace(query=urlencode(options))


def _from_socket_url(parts: SplitResult) -> Address:
    settings = dict(parse_url(f"unix://{parts.netloc}{parts.path}?{parts.query}"))
    if "path" not in settings or parts.hostname:
        raise ValueError("it has no absolute socket path")
    return Address("single", _checked_dialer(settings), [("", 0)])


def _from_sentinel_url(transport: str, parts: SplitResult) -> Address:
    seeds = _nodes(parts, 26379)
    service, _, db = parts.path.strip("/").partition("/")
    if not service:
        raise ValueError("it does not name the master")
    settings = _tcp_settings(transport, parts, db)
    dialer = _checked_dialer(settings)
    credentials = {name: settings.get(f"sentinel_{name}") for name in ("username", "password")}
    sentinel_dialer = Dialer.like(dialer.connection_class, settings | credentials | {"db": 0})
    return Address("sentinel", dialer, seeds, sentinel_dialer, service)


def _tcp_settings(transport: str, parts: SplitResult, db: str) -> dict[str, Any]:
    """Let redis-py read all but the hosts, of which it takes only one."""
    if db and not db.isdecimal():
        raise ValueError(f"the database is not a number {_ENCODE}")
    credentials, at, _ = parts.netloc.rpartition("@")
    return dict(parse_url(f"{transport}://{credentials}{at}host/{db}?{parts.query}"))


def _checked_dialer(settings: dict[str, Any]) -> Dialer:
    dialer = Dialer.like(settings.get("connection_class", Connection), settings)
    try:
        dialer.connection(("localhost", 6379))  # made, but not connected
    except Exception as error:
        raise ValueError(f"an option in its query does not fit ({error})") from None
    if timeouts := [name for name in ("socket_timeout", "socket_connect_timeout") if name in settings]:
        logger.warning(
            "The cache does not use %s from its Redis URL. Set Cache(redis_timeout=), the silence after"
            " which Redis counts as away",
            " or ".join(timeouts),
        )
    return dialer


def _nodes(parts: SplitResult, default_port: int) -> list[Node]:
    hosts = parts.netloc.rpartition("@")[2]
    return [_node(host, default_port) for host in hosts.split(",")]


def _node(host: str, default_port: int) -> Node:
    try:
        parts = urlsplit("//" + host.strip())
        port = parts.port
    except ValueError:
        raise ValueError(f"a port is not a number from 0 to 65535 {_ENCODE}") from None
    if not parts.hostname:
        raise ValueError("it has no host")
    return parts.hostname, port or default_port
