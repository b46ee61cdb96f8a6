"""What a database session has chosen that decides whose rows it sees. A feature finds that out (see `_sql`).

- What was chosen before a call is part of its variant.
- A call whose session may choose later goes past the cache, and a load that reads under a choice which its
  variant lacks is for its own caller alone. Neither holds if the cache has a partition, which then stands
  for the choice, or says `tenants=False`.
"""

import logging
from collections.abc import Iterable
from typing import TypeAlias
from weakref import WeakKeyDictionary, WeakSet

from msgspec.structs import asdict

from asyncguard._bounded import Once
from asyncguard._core.context.nesting import Running, doubt_load, enclosing_loads, is_in_a_load
from asyncguard._core.context.transactions import NO_CHOICE, TRANSACTIONS, Choice
from asyncguard._core.entry import Entry
from asyncguard._core.policy import Policy
from asyncguard._core.stats.records import Unstored
from asyncguard._core.variants import Terms
from asyncguard._options import CacheOptions

logger = logging.getLogger("asyncguard")

Choices: TypeAlias = tuple[Choice, ...]  # of a call's sessions, in the order of its arguments

# The kinds of the parts of a choice. The text of a part that is LATER says who may choose.
DATABASE, SCHEMAS, SETTING, CUSTOM, LATER = "database", "schema map", "setting", "custom setting", "later"

_ENOUGH_REFUSALS = 20
_FUNCTIONS: WeakSet[Policy] = WeakSet()
_REPORTED: WeakKeyDictionary[Policy, Once] = WeakKeyDictionary()


class ChosenTerms(Terms, frozen=True):
    """Those of a call whose sessions have chosen. Only an entry of that very variant suits it."""

    chosen: Choice = NO_CHOICE

    @classmethod
    def of(cls, terms: Terms, choices: Choices) -> "ChosenTerms":
        variant = repr((terms.variant or "", [sorted(choice) for choice in choices]))
        return cls(**asdict(terms.of_variant(variant)), chosen=NO_CHOICE.union(*choices))

    def suits(self, entry: Entry) -> bool:
        return entry.variant == self.variant and super().suits(entry)


def keep_apart(policy: Policy) -> None:
    """Its calls put `choices_of_call` in their variants, which the requests for a page do not."""
    _FUNCTIONS.add(policy)


def choices_of_call(options: CacheOptions, policy: Policy, given: Choices) -> Choices:
    """Those of the sessions that it is given, and then of the others around it, which it may use too.

    Most functions use none of those, and must not load again for each. So all but their settings count only
    once the loader has been seen to use one. Until then `note_use` keeps such a load from being stored.
    """
    choices = given
    if TRANSACTIONS.get() and (around := _around(borrows=not given and policy.borrowing.is_known)):
        others = around.difference(*given)
        choices += (others,) if others else ()
    if choices and is_declared(options):
        ignored = (LATER,) if options.tenants else (LATER, CUSTOM)
        kept = [frozenset([part for part in choice if part[0] not in ignored]) for choice in choices]
        return tuple(filter(None, kept))
    return choices


def _around(*, borrows: bool) -> Choice:
    around = NO_CHOICE
    for each in TRANSACTIONS.get():
        if each.is_open and (choice := each.choice if borrows else each.settings):
            around |= choice
            if is_in_a_load():  # A hit runs no statement, and the loads around it are built on it.
                note_use(choice, each.opened_at, each.chosen_at)
    return around


def who_chooses_later(choices: Choices) -> str | None:
    for choice in choices:
        for kind, text in choice:
            if kind is LATER:
                return text
    return None


def note_use(choice: Choice, opened_at: int, chosen_at: int = 0) -> None:
    """The caller is about to read through a session, which was opened and last set at these ticks."""
    for load in enclosing_loads():
        options, terms = load.tiers.options, load.request.terms
        ignored = [] if options.tenants else [CUSTOM]
        if is_declared(options):
            # A partition stands for what is chosen in the load. Two of its users may have chosen before.
            ignored += [DATABASE, SCHEMAS, LATER] + ([] if 0 < chosen_at < load.began else [SETTING, CUSTOM])
        elif opened_at > load.began or load.request.policy not in _FUNCTIONS:
            # A loader's code names its own database. A page gets a session only if that is said to be shared.
            ignored.append(DATABASE)
        unknown = choice - terms.chosen if isinstance(terms, ChosenTerms) else choice
        if parts := [part for part in unknown if part[0] not in ignored]:
            doubt_load(load, Unstored.CHOICE)
            _report_parts(load.request.policy, parts, has_declared=is_declared(options))


def note_lock() -> None:
    """A hit would take no lock, so its caller would act on rows that others are free to change."""
    for load in enclosing_loads():
        doubt_load(load, Unstored.LOCK)
        _report(load.request.policy, "it takes a lock", "Take the lock outside the cached function")


def note_unwatched(load: Running, cause: str, cure: str) -> None:
    """No write would drop its value."""
    doubt_load(load, Unstored.UNWATCHED)
    _report(load.request.policy, cause, f"{cure}. Or give it track=False, so that it lives by its ttl")


def report_later(policy: Policy, who: str) -> None:
    _report(
        policy,
        f"{who} may choose whose rows its session sees",
        "If that is so, write Cache(partition=tenant.get), where tenant is a ContextVar that holds the"
        " choice. If not, write Cache(tenants=False)",
    )


def _report_parts(policy: Policy, parts: Iterable[tuple[str, str]], *, has_declared: bool) -> None:
    """With no values, which may be secrets."""
    for kind, text in parts:
        if has_declared:
            _report(policy, f"it uses a session with a {kind} of its caller's", "Pass it as an argument")
        elif kind is DATABASE and policy.counters.times_unstored(Unstored.CHOICE) < _ENOUGH_REFUSALS:
            policy.borrowing.note()  # which usually puts it in the variant of the next call
        else:
            report_later(policy, text if kind is LATER else f"a {kind} that was unknown before the call")


def _report(policy: Policy, cause: str, cure: str) -> None:
    if _REPORTED.setdefault(policy, Once()).is_new(cure):
        logger.warning("%s is not cached, as %s. %s", policy.name, cause, cure)


def is_declared(options: CacheOptions) -> bool:
    """Whether the application has said what stands for a choice that comes later."""
    return options.partition is not None or not options.tenants
