"""Which parameters of a query string go into the key."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from asyncguard._http.rules import known
from asyncguard._http.rules.known import Names
from asyncguard._http.rules.memo import Memo


class Query(NamedTuple):
    kept: bytes  # for the key, and for the request that fills the cache
    credential: bytes | None  # the name of a parameter that rules out sharing


class Queries(Memo[bytes, Query]):
    """`queries[query_string]` sorts it. `counted` is a rule's `query`, and `ignored` its `ignore_query`."""

    def __init__(
        self, counted: Sequence[str] | None, ignored: Sequence[str], credentials: Sequence[str], anyone: bool
    ) -> None:
        super().__init__(self._sort)
        self._counted = None if counted is None else Names(counted)
        self._ignored = Names(ignored)
        self._credentials = Names(() if anyone else (*known.CREDENTIAL_QUERY.texts, *credentials))

    def _sort(self, query: bytes) -> Query:
        kept, counted = [], self._counted
        for pair in query.split(b"&"):
            name = unquote_to_bytes(pair.partition(b"=")[0].replace(b"+", b" "))
            # A rule that names a credential exactly wants a copy for each value.
            if name.lower() in self._credentials and (counted is None or name not in counted.exact):
                return Query(query, name)
            if name not in self._ignored and (counted is None or name in counted):
                kept.append(pair)
        return Query(b"&".join(kept), None)
