"""Whether a GET or HEAD may share a response. If it may, memory answers it, or else a `Visit`."""

from collections.abc import Awaitable
from functools import partial

from starlette.types import ASGIApp, Receive, Scope, Send

from asyncguard._core.nesting import FRAME, only_reads
from asyncguard._http.identity import unkeyed_credential
from asyncguard._http.nesting import FILLING
from asyncguard._http.overload import forward
from asyncguard._http.refusals import because, because_of_the_response
from asyncguard._http.rules.cache_status import HIT
from asyncguard._http.rules.fields import Headers
from asyncguard._http.rules.stored import Stored, Unshared
from asyncguard._http.section import Section
from asyncguard._http.targets import Target
from asyncguard._http.verified import verified
from asyncguard._http.visit import Visit
from asyncguard._verify.check import is_chosen

EXCLUDED = because("rule")


def read_with_care(
    app: ASGIApp, target: Target, scope: Scope, receive: Receive, send: Send
) -> Awaitable[None]:
    """As `read`, for a target that may not be plain, or inside another middleware's fill."""
    section = target.section
    if FILLING in scope:
        if target.leaf is not None:
            target.show_route(scope, target.leaf)
        app = section.inside(scope, app)
    if section.is_excluded:
        return forward(app, section, scope, receive, send, EXCLUDED)
    if target.security is not None and target.security.must_check(scope):
        return forward(app, section, scope, receive, send, because("security"))
    return read(app, target, scope, receive, send)


def read(app: ASGIApp, target: Target, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
    section = target.section
    engine = section.engine
    if (leaf := target.leaf) is not None:
        target.show_route(scope, leaf)
    if not engine.is_in_use():
        refusal = because("disabled", engine.reason_for_bypass())
    elif isinstance(screened := section.screen.sort(scope["headers"]), bytes):
        refusal = section.site.refusals[screened]
    elif (query := scope.get("query_string")) and (name := section.queries[query].credential):
        refusal = section.site.refusals[b"query:" + name]
    elif not section.anyone and (credential := unkeyed_credential(scope, screened[0])):
        refusal = because(credential)
    elif not engine.partitions_or_verifies:
        return _share(app, target, scope, receive, send, screened)
    elif _may_name_a_tenant(section, scope):
        refusal = because("partition")
    else:
        answer = partial(_share, app, target, scope, receive, send, screened)
        is_verified = is_chosen(engine, target.policy)
        return verified(app, section, scope, screened[0], answer) if is_verified else answer()
    return forward(app, section, scope, receive, send, refusal)


def _may_name_a_tenant(section: Section, scope: Scope) -> bool:
    """`anyone` and `credentials` widen sharing within a partition, so only where that is known."""
    if not (section.anyone or section.site.lists.names_all_credentials):
        return False
    return section.site.tenants.are_unknown() and (
        section.screen.has_strangers(scope["headers"]) or bool(unkeyed_credential(scope, ()))
    )


def _share(
    app: ASGIApp,
    target: Target,
    scope: Scope,
    receive: Receive,
    send: Send,
    screened: tuple[Headers, Headers],
) -> Awaitable[None]:
    section, policy, (keyed, conditions) = target.section, target.policy, screened
    engine, key = section.engine, section.key(scope, keyed)
    variant = section.variant_key(key, scope) if key in section.hints.occupants else key
    make = (
        None
        if FILLING in scope or not ((frame := FRAME.get()) is None or only_reads(frame))
        else engine.memory.hit(variant, policy) or engine.memory.hit_aside(variant, policy, section.terms)
    )
    page = make and make()
    if type(page) is Stored and page.is_reusable and section.suits(page, scope):
        policy.counters.memory_hits.add()
        return section.delivery.send(scope, send, page, HIT, engine.clock.now() - page.born, conditions)
    if type(page) is Unshared:
        return forward(app, section, scope, receive, send, because_of_the_response(page.reason))
    if target.is_page or engine.partition is not None:
        app = partial(target.call_checked, app)
    return Visit(app, section, scope, receive, send, keyed, conditions, key).serve()
