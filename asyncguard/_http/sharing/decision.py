"""Whether a GET or HEAD may share a response, and under which key.

All that a request carries is in the key, known to describe nobody, withheld from the call that makes the
page, or a reason to bypass the cache. What nobody has listed is never taken to describe nobody.

    carrier                     sorted in      what is unknown there
    headers, cookies            headers.py     bypasses
    query                       query.py       is in the key
    user, session, certificate  identity.py    bypasses
    context variables           carriers.py    bypasses, as nothing shows who reads one
    request.state, the scope    carriers.py    has its name in the key, and its value withheld
    the client's address                       is withheld

anonymous.py does the withholding. A response is not shared if the app has used a withheld value.
"""

from starlette.types import Scope

from asyncguard._http.rules.fields import Headers
from asyncguard._http.section import Section
from asyncguard._http.sharing.identity import unkeyed_credential, user_id
from asyncguard._http.sharing.refusals import Refusal, because

Admitted = tuple[str, Headers, Headers]
"""The page's key, the headers that are in it, and the request's conditions."""


def decide(section: Section, scope: Scope) -> Admitted | Refusal:
    site, query = section.site, scope.get("query_string")
    screened = section.screen.sort(scope["headers"])
    if isinstance(screened, bytes):
        return site.refusals[screened]
    keyed, conditions = screened
    if query and (name := section.queries[query].credential):
        return site.refusals[b"query:" + name]
    if not section.anyone and (credential := unkeyed_credential(scope, keyed)):
        return because(credential)
    carried = section.carriers.sort(scope)
    if carried.unknown_variable is not None:
        return site.refusals.of_variable(carried.unknown_variable)
    key = section.keys[  # recent.py reads these
        query,
        # Both: `path` merges "/a%2Fb" with "/a/b", and middleware that rewrites it leaves `raw_path`.
        scope.get("raw_path"),
        scope["path"],
        scope.get("root_path"),
        scope.get("scheme"),
        user_id(scope) + carried.values if "user" in scope and not section.anyone else carried.values,
        carried.names,
        tuple(keyed),
    ]
    if section.engine.partition is None:
        return key, keyed, conditions
    if _may_name_a_tenant(section, scope):
        return site.refusals.of_partition()
    return site.tenants.of_keys() + key, keyed, conditions


def _may_name_a_tenant(section: Section, scope: Scope) -> bool:
    """`anyone` and `credentials` widen sharing within a partition, so only where that is known."""
    if not (section.anyone or section.site.lists.names_all_credentials):
        return False
    return section.site.tenants.are_unknown() and (
        section.screen.has_strangers(scope["headers"]) or bool(unkeyed_credential(scope, ()))
    )
