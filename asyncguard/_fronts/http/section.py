"""A rule bound to a cache: the keys, tags and members of its requests."""

import re
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

from starlette.types import Scope

from asyncguard._engine.engine import Engine
from asyncguard._fronts.http.hints import Hints
from asyncguard._fronts.http.identity import user_id
from asyncguard._fronts.http.rule import Rule
from asyncguard._pure.http.fields import Headers
from asyncguard._pure.http.memo import Memo
from asyncguard._pure.http.sharing import Screen, matching
from asyncguard._pure.http.stored import PageCodec
from asyncguard._pure.http.variants import digest

_CODEC = PageCodec()


def _key(parts: tuple[Any, ...]) -> str:
    terms, scheme, root, path, *rest, keyed = parts
    # The order of headers counts only among those of one name.
    return "http:" + digest(
        [terms, scheme, root, path.encode(errors="surrogatepass"), *rest, sorted(keyed, key=itemgetter(0))]
    )


_KEYS = Memo(_key)


def route_path(scope: Scope) -> str:
    """The path below the root, as Starlette's routes see it. Only some servers put the root into `path`."""
    path: str = scope["path"]
    prefix = scope.get("root_path")
    if prefix and path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/"):
        return path[len(prefix) :]
    return path


class Section:
    """The part of a site that one rule covers."""

    def __init__(
        self, rule: Rule, engine: Engine, ignore_headers: Sequence[str], ignore_cookies: Sequence[str]
    ) -> None:
        self.filter = None if rule._bloom is None else rule._bloom._filter
        if self.filter is not None and self.filter.engine is not engine:
            raise ValueError(
                f"the filter of {rule!r} belongs to another cache: make it with this one's bloom()"
            )
        self._rule = rule
        self.engine = engine
        self.policy = engine.policy(
            rule.path, filter=self.filter, late_tags=True, copy=False, codec=_CODEC, **rule._options
        )
        self.defaults = rule._defaults
        self.is_excluded = self.defaults.ttl == 0
        self.anyone = rule._anyone
        self.caps_loads = rule._caps_loads
        self.not_found = rule._not_found
        self.hints = Hints()
        has_ttl = self.defaults.ttl is not None
        self.screen = Screen(
            vary=rule._vary,
            negotiated=has_ttl,
            anyone=rule._anyone,
            ignore_headers=ignore_headers,
            ignore_cookies=ignore_cookies,
        )
        self._ignored_query = matching(rule._ignore_query) if rule._ignore_query else None
        # A deploy that narrows who may share must not serve what was stored under the wider terms.
        self._terms = digest(
            [has_ttl, rule._anyone, sorted(rule._vary), sorted(ignore_headers), sorted(ignore_cookies)]
        )

    def key(self, scope: Scope, keyed: Headers) -> str:
        query = scope.get("query_string")
        key = _KEYS[
            self._terms,
            scope.get("scheme"),
            scope.get("root_path"),
            # Both: `path` merges "/a%2Fb" with "/a/b", and middleware that rewrites it leaves `raw_path`.
            scope["path"],
            scope.get("raw_path"),
            self.query(scope) if query else b"",
            user_id(scope) if "user" in scope and not self.anyone else "",
            tuple(keyed),
        ]
        return key if self.engine.partition is None else self.engine.prefix() + key

    def query(self, scope: Scope) -> bytes:
        query: bytes = scope.get("query_string", b"")
        if not query or (ignored := self._ignored_query) is None:
            return query
        return b"&".join(pair for pair in query.split(b"&") if not ignored.fullmatch(pair.partition(b"=")[0]))

    def parameters(self, scope: Scope) -> dict[str, Any] | None:
        """None if a converter refuses its text, as `int` does with thousands of digits."""
        found = self._rule._regex.match(route_path(scope))
        assert found is not None
        try:
            return {
                name: converter.convert(found[name]) for name, converter in self._rule._converters.items()
            }
        except ValueError:
            return None

    def tags(self, scope: Scope, parameters: dict[str, Any]) -> tuple[str, ...]:
        """`invalidate_path` finds a page by its whole path, its path in the app, or that in its mount."""
        whole = scope.get("root_path", "")
        roots = {whole, whole.removeprefix(scope.get("app_root_path", whole)), ""}
        paths = sorted({root + path for path in self._spellings(scope, parameters) for root in roots})
        named = dict.fromkeys(template.render(parameters) for template in self._rule._tags)
        return (*self.policy.tags, *map(self.engine.path_tag, paths), *self.engine.tags(named))

    def member(self, parameters: dict[str, Any]) -> bytes | None:
        template = self._rule._member
        return (
            None
            if self.filter is None or template is None
            else self.filter.member(template.value(parameters))
        )

    async def invalidate(self, scope: Scope) -> None:
        root, paths = scope.get("root_path", ""), self._spellings(scope, self.parameters(scope))
        await self.engine.invalidate_tags(self.engine.path_tag(root + path) for path in paths)

    def _spellings(self, scope: Scope, parameters: dict[str, Any] | None) -> set[str]:
        """The path as it came and as the app would write it: /products/007 must go with /products/7."""
        paths, converters = {route_path(scope)}, self._rule._converters
        if parameters:
            with suppress(AssertionError, NotImplementedError, ValueError):
                texts = {name: converters[name].to_string(value) for name, value in parameters.items()}
                paths.add(self._rule._format.format_map(texts))
        return paths


class Sections(Memo[str, Section | None]):
    """`sections[path]` is the first that covers the path."""

    def __init__(self, sections: list[Section]) -> None:
        by_group = {f"rule{index}": section for index, section in enumerate(sections)}
        # One expression for all, so that a path with no rule costs one match however many there are.
        match = re.compile(
            "|".join(f"(?P<{name}>{each._rule._pattern})" for name, each in by_group.items())
        ).match
        super().__init__(lambda path: by_group[found.lastgroup or ""] if (found := match(path)) else None)
