"""What the leader of a flight does until it has a `Load`: take a slot, and win the lock."""

from collections.abc import Awaitable, Callable

from asyncguard._core.contest import Contest
from asyncguard._core.flight import Leader, Next
from asyncguard._core.lifetimes import REST
from asyncguard._core.load import Load, serve_former
from asyncguard._core.patience import ENDLESS
from asyncguard._core.request import READ, Found, Request
from asyncguard._core.stats import RIVAL
from asyncguard._core.store import Denied, Fence, Held, Mode, Verdict
from asyncguard._core.tiers import Tiers

_CURRENT = Verdict.CURRENT


def ignore() -> None:
    pass


async def lead(
    tiers: Tiers,
    leader: Leader,
    request: Request,
    found: Found,
    contest: Contest,
    on_wait: Callable[[], None] = ignore,
) -> Found | Load | None:
    """Win the lock, or find the value that its holder has stored. None if the caller leaves."""
    clock = tiers.clock
    try:
        while True:
            # The slot comes first, or a queue in this process would hold up the whole fleet.
            if not leader.slot.try_take():
                if request.purpose is READ and found.is_servable(clock.now()):
                    return serve_former(tiers, request, leader, found)
                on_wait()
                if not await leader.slot.take((contest.patience or ENDLESS).give_up_at):
                    break

            answer = await acquire(tiers, leader, request, found, contest.mode(found, clock))
            if isinstance(answer, Denied):
                contest.note(answer)
                request.policy.misses.note(False)
            elif not isinstance(answer, Held):
                return _begin(tiers, request, found, leader, answer)
            elif found.is_servable(clock.now()):
                return serve_former(tiers, request, leader, found, min(REST, answer.seconds_left))
            else:
                on_wait()
                if not await contest.wait_for(answer, leader):
                    break

            found = await tiers.look(request, in_memory=False)
            if found.source is RIVAL and not request.is_aside:
                # Or the waiters would take turns at finding this out, and each rejoin the flight.
                request.policy.rivalry.note()
                leader.finish(Next.LOOK_AGAIN)
                return None
            if result := _serve_after_look(tiers, request, found, leader, contest, answer):
                return result
    except BaseException:
        leader.resign()
        raise
    leader.resign()
    return None


def _serve_after_look(
    tiers: Tiers, request: Request, found: Found, leader: Leader, contest: Contest, answer: Held | Denied
) -> Found | None:
    now = tiers.clock.now()
    if request.purpose is READ and found.is_young(now):
        return contest.credit(serve_former(tiers, request, leader, found))
    if answer is Denied.RESTING and found.hides_errors(now):
        return serve_former(tiers, request, leader, found, REST / 4, has_failed=True)
    return None


def _begin(tiers: Tiers, request: Request, found: Found, leader: Leader, fence: Fence) -> Found | Load:
    # We miss; A's load ends, and so does its flight; we lead a new one. A lock would have told us
    # that the entry has changed. Without one, look once more.
    if fence.verdict is not _CURRENT and (newer := tiers.recall(request)) is not None:
        if request.purpose is READ and newer.is_young(tiers.clock.now()):
            return serve_former(tiers, request, leader, newer)
        found = newer
    return Load(tiers, request, found, leader, fence)


def acquire(
    tiers: Tiers, leader: Leader, request: Request, found: Found, mode: Mode
) -> Awaitable[Fence | Held | Denied]:
    policy = request.policy
    ttl = min(policy.options.lock_ttl, policy.options.takeover)
    question = leader.lock.acquire(mode, found.entry_id, ttl, request.tags, policy.late_tags.are_expected)
    return tiers.delays.timed(question)
