"""Whether a GET or HEAD may share a response, and under which key.

All that a request carries is in the key, known to describe nobody, withheld from the call that makes the
page, or a reason to bypass the cache. What nobody has listed is never taken to describe nobody.

    carrier                     sorted in      what is unknown there
    headers, cookies            headers.py     bypasses
    query                       headers.py     is in the key
    user, session, certificate  identity.py    bypasses
    context variables           carriers.py    bypasses, as nothing shows who reads one
    request.state, the scope    carriers.py    has its name in the key, and its value withheld
    the client's address                       is withheld

anonymous.py does the withholding. A response is not shared if the app has used a withheld value.
"""

from contextvars import copy_context
from typing import Any

from starlette.types import Scope

from asyncguard._http.rules.fields import Headers
from asyncguard._http.section import Section
from asyncguard._http.sharing.carriers import USUAL_SCOPE
from asyncguard._http.sharing.identity import unkeyed_credential, user_id
from asyncguard._http.sharing.refusals import PARTITION, Refusal, because

Admitted = tuple[str, Headers, Headers]
"""The page's key, the headers that are in it, and the request's conditions."""


def decide(section: Section, scope: Scope) -> Admitted | Refusal:
    result: Any = section.sorter.sort(scope["headers"])
    if type(result) is bytes:
        return section.site.refusals[result]
    if (query := scope.get("query_string")) and (name := section.queries[query].credential):
        return section.site.refusals[b"query:" + name]
    keyed, conditions = result
    who = ""
    names: tuple[str, ...] = ()
    if scope.get("state") or scope.get("extensions") or copy_context() or not USUAL_SCOPE.issuperset(scope):
        if isinstance(added := _what_was_added(section, scope, keyed), Refusal):
            return added
        who, names = added
    key = section.keys[  # section.py takes these apart
        query,
        # Both: `path` merges "/a%2Fb" with "/a/b", and middleware that rewrites it leaves `raw_path`.
        scope.get("raw_path"),
        scope["path"],
        scope.get("root_path"),
        scope.get("scheme"),
        who,
        names,
        tuple(keyed),
    ]
    if section.engine.partition is None:
        return key, keyed, conditions
    if _may_name_a_tenant(section, scope):
        section.site.refusals.report(PARTITION)
        return because("partition")
    return section.site.tenants.of_keys() + key, keyed, conditions


def _what_was_added(section: Section, scope: Scope, keyed: Headers) -> tuple[str, tuple[str, ...]] | Refusal:
    """By the server and outer middleware. For the key: the values that count, and the other names."""
    if not section.anyone and (credential := unkeyed_credential(scope, keyed)):
        return because(credential)
    carried = section.carriers.sort(scope)
    if carried.unknown_variable is not None:
        return section.site.refusals.of_variable(carried.unknown_variable)
    return ("" if section.anyone else user_id(scope)) + carried.values, carried.names


def _may_name_a_tenant(section: Section, scope: Scope) -> bool:
    """`anyone` and `credentials` widen sharing within a partition, so only where that is known."""
    if not (section.anyone or section.site.lists.names_all_credentials):
        return False
    return section.site.tenants.are_unknown() and (
        section.sorter.has_strangers(scope["headers"]) or bool(unkeyed_credential(scope, ()))
    )
