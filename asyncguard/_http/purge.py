"""What an unsafe method invalidates: its own path, and those that its response names (RFC 9111, 4.4)."""

from collections.abc import Iterator
from urllib.parse import quote, unquote, urljoin, urlsplit

from starlette.types import Message, Scope, Send

from asyncguard._http.routing.routes import below, route_path
from asyncguard._http.routing.targets import Targets
from asyncguard._http.sending.messages import START, rereadable
from asyncguard._http.site import Site
from asyncguard._invalidation import path_changes

_LOCATIONS = (b"location", b"content-location")
_HOSTS = (b"host", b"x-forwarded-host")


def purging(site: Site, targets: Targets, scope: Scope, send: Send) -> Send:
    asked, partition = dict(scope), site.tenants.present()  # The app may change both.

    async def send_purged(message: Message) -> None:
        # Before the head leaves: a client follows a redirect without waiting for the body.
        if message["type"] == START and message["status"] < 400:
            message = rereadable(message)
            if changes := path_changes(site.engine, partition, _paths(targets, asked, message)):
                await site.engine.tiers.change(changes)
        await send(message)

    return send_purged


def _paths(targets: Targets, scope: Scope, head: Message) -> Iterator[str]:
    root, own = scope.get("root_path") or "", route_path(scope)
    mount = root.removeprefix(scope.get("app_root_path", root))  # Apps often leave out a proxy's prefix.
    paths = {own}
    for name, value in head["headers"]:
        if name.lower() in _LOCATIONS and (whole := _on_this_host(value, root + own, scope)):
            inner = [path for prefix in (root, mount) if (path := below(prefix, whole)) is not None]
            paths.update(inner[:1])
            if not inner:
                yield whole  # outside this mount, where another middleware may keep it
    for path in paths:
        if target := targets.find(path, scope) or (path != own and targets.find(_twin(path), scope)):
            section = target.section
            if section.is_purged_by(scope["method"]):
                yield from (root + each for each in section.spellings(path))


def _twin(path: str) -> str:
    """Routers redirect between a path with a final slash and one without."""
    return path[:-1] if path.endswith("/") else path + "/"


def _on_this_host(location: bytes, base: str, scope: Scope) -> str | None:
    """Its path. The scheme is not compared, as behind a proxy the app often has the wrong one."""
    try:
        url = urlsplit(urljoin(quote(base), location.decode(errors="replace").strip()))
    except ValueError:
        return None
    hosts = {_plain(value.decode("latin-1")) for name, value in scope["headers"] if name in _HOSTS}
    if url.scheme not in ("", "http", "https") or (url.netloc and _plain(url.netloc) not in hosts):
        return None
    return unquote(url.path) or "/"


def _plain(host: str) -> str:
    return host.lower().removesuffix(":80").removesuffix(":443").removesuffix(".")
