"""The rows in which a peer does better, and why."""

from fnmatch import fnmatch

from benchmarks.results import (
    OURS,
    DrillResult,
    OverloadResult,
    Race,
    Role,
    SpaceResult,
    StampedeResult,
    TrafficResult,
)

from .tables import milliseconds, times

# By the name of a row. The first pattern that matches counts.
_REASONS = {
    "nested-*": "asyncguard also records in Redis what the value was built from, and checks that on a read.",
    "*misses*": "A miss takes a lock, checks for an invalidation during its load, and keeps a copy in memory."
    " The peers send a `GET` and a `SET`.",
    "*first-hits*": "asyncguard checks each entry's tags and age, and keeps a copy in memory.",
    "batch-*": "asyncguard checks each entry's tags and age. The peers decode a bare value.",
    "invalidate-*": "An invalidation also stops running loads from storing, and tells every process."
    " The peers send one `DEL`.",
    "set-*": "A `set` also stops running loads from storing, and tells every process."
    " The peers send one `SET`.",
    "megabyte-*": "asyncguard inflates the value, which it has stored at half its size. On loopback that"
    " takes longer than it saves; `Cache(compress=False)` turns it off.",
    "process-method": "asyncguard binds a method in Python, so that `obj.get.refresh(42)` works too.",
    "process-*": "Its callers share the object, or what is inside. asyncguard also checks the"
    " types of the arguments, its tags, and whether the call is inside a load or a transaction.",
    "delay-*": "Both wait for one round trip a call, so this is a tie.",
    "stampede": "asyncguard also renews its lock, checks for an invalidation and wakes its waiters.",
    "overload-flush": "cashews goes on serving the copies in its memory. asyncguard trusts a copy for"
    " `memory_ttl`, and then finds that Redis has lost it.",
    "overload-clear": "asyncguard drops every copy in every process at once, so all must be loaded again.",
}
_LEAST_LEAD = 0.01  # of the calls in an overload drill. Runs differ by as much.


def lines(results):
    """A Markdown list, with the rows that share a reason in one item."""
    finders = {
        Race: _race,
        TrafficResult: _traffic,
        SpaceResult: _space,
        StampedeResult: _stampede,
        OverloadResult: _overload,
        DrillResult: _drill,
    }
    by_reason = {}
    for result in results:
        reason = next((text for name, text in _REASONS.items() if fnmatch(result.name, name)), "")
        for win in finders[type(result)](result):
            by_reason.setdefault(reason, []).append(win)
    return [f"- {' '.join(wins)}\n  {reason}".rstrip() for reason, wins in by_reason.items()]


def _race(race):
    if race.best_peer and (ratio := race.ratio_to(race.best_peer)) < 1:
        title = f"{race.title}, with no Redis" if race.name.startswith("process-") else race.title
        yield f"**{title}:** {race.best_peer.label}, {times(1 / ratio)} as fast."


def _traffic(result):
    for measure, name in result.MEASURES.items():
        if (peer := result.least(measure, Role.PEER)) and (ratio := result.ratio_to(peer, measure)) < 1:
            yield f"**{result.title}:** asyncguard has {times(1 / ratio)} the {name} of {peer.label}."


def _space(result):
    if result.share and result.share > 1:
        yield f"**{result.title}:** asyncguard takes {times(result.share)} the memory of the smallest peer."


def _stampede(result):
    ours = result.libraries[OURS]
    for library, peer in result.libraries.items():
        if peer.loads <= ours.loads and not peer.failed_calls:
            if peer.wait < ours.wait:
                waits = f"{milliseconds(peer.wait)} against {milliseconds(ours.wait)}"
                yield f"**Stampede:** {library} answers sooner, in {waits}."
            if peer.commands < ours.commands:
                yield f"**Stampede:** {library} sends {peer.commands} commands against {ours.commands}."


def _overload(result):
    for span, shares in result.served.items():
        best = max(shares, key=shares.get)
        if shares[best] >= shares[OURS] + _LEAST_LEAD:
            yield f"**{result.title}, {span}:** {best} serves {shares[best]:.0%} against {shares[OURS]:.0%}."


def _drill(drill):
    if not drill.outcomes[OURS].safe:
        yield f"**{drill.title}:** asyncguard fails the drill: {drill.outcomes[OURS].text}."
