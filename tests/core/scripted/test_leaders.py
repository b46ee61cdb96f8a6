"""Winning the lock, and each way in which a leader's turn ends."""

import pytest

from asyncguard import Overloaded
from asyncguard._core.store import Changed, Held, Mode, Verdict

HELD = Held(b"other", 4)


class TestLock:
    def test_a_fresh_entry_needs_none(self, core):
        assert core.miss(found=core.entry("v1")).value == "v1"
        assert not core.store.locks

    def test_a_leader_waits_for_its_holder_and_shares_that_value(self, core):
        a, b = core.miss(), core.call()
        core.answer("acquire", HELD)
        assert core.answer("wait").seconds == pytest.approx(4, abs=0.01)
        core.answer("look", core.entry("theirs"))
        assert (a.value, b.value, core.stats.loads, core.stats.merged) == ("theirs", "theirs", 0, 2)
        core.assert_at_rest()

    def test_a_caller_with_a_stale_value_never_waits(self, core):
        a = core.miss(found=core.entry("v1", fresh=-1, stale=30))
        assert core.call().value == "v1"
        core.answer("acquire", HELD)
        assert (a.value, core.stats.stale) == ("v1", 2)
        core.assert_at_rest()

    def test_the_fleet_does_not_queue_behind_fruitless_loads(self, core):
        core.miss()
        for holder in (b"first", b"second"):
            assert core.answer("acquire", Held(holder, 4)).mode is Mode.LOCK
            core.answer("wait")
            core.answer("look")
        core.answer("acquire", Held(b"third", 4))
        core.answer("look")
        assert core.question("acquire").mode is Mode.UNLOCKED

    def test_two_releases_do_not_look_again_without_end(self, core):
        core.miss()
        for _ in range(4):
            assert core.answer("acquire", Changed()).mode is Mode.LOCK
            core.answer("look", theirs := b"the id of an entry that lacks our tags")
        question = core.question("acquire")
        assert (question.mode, question.seen) == (Mode.UNLOCKED, theirs)

    @pytest.mark.parametrize("verdict", [Verdict.AWAY, Verdict.LOCAL])
    def test_without_one_a_slow_miss_finds_the_load_that_ended_meanwhile(self, core, verdict):
        a, slow = core.call(), core.call()
        core.answer("look")
        core.grant(a, unshared=verdict).returns("v1")
        core.answer("look")
        core.grant(slow, unshared=verdict)
        assert (slow.value, core.stats.loads) == ("v1", 1)

    def test_an_impatient_waiter_loads_without_it(self, core):
        core.loading()
        core.call(patience=3)
        core.run(2.9)
        assert not core.asked
        core.run(0.2)
        assert core.question("acquire").mode is Mode.UNLOCKED


PHASES = ["acquire", "wait", "look again", "loader", "add_tags", "look after an error"]


def leader_in(core, phase):
    a = core.miss(found=core.entry("v0", fresh=-1, if_error=30))
    if phase in ("wait", "look again"):
        core.answer("acquire", HELD)
        if phase == "look again":
            core.answer("wait")
    elif phase != "acquire":
        core.grant(a)
        if phase == "look after an error":
            a.raises(OSError())
        elif phase != "loader":
            a.returns("v1", late_tags=["t"] if phase == "add_tags" else ())
    assert core.asked == ([] if phase == "loader" else [f"{phase.split()[0]} k"])
    return a


class TestCancellation:
    @pytest.fixture
    def core(self, new_core):
        return new_core(memory=False, max_loads=1)

    def test_during_the_first_look(self, core):
        core.call().cancel()
        core.assert_at_rest()

    @pytest.mark.parametrize("phase", PHASES)
    def test_a_lone_leader_leaves_nothing(self, core, phase):
        a = leader_in(core, phase)
        a.cancel()
        assert a.task.cancelled() and [lock.is_released for lock in core.store.locks] == [True]
        assert core.stats.loads == core.stats.loads_ended
        core.assert_at_rest()

    @pytest.mark.parametrize("phase", PHASES)
    def test_the_newest_waiter_leads_under_the_same_lock(self, core, phase):
        a, older, newer = leader_in(core, phase), core.call(), core.call()
        for look in core.store.questions[-2:]:  # there was a value, which may have to stand in
            look.reply.set_result(None)
        core.run()
        a.cancel()
        core.grant(newer)
        assert newer.is_loading and core.store.locks == [newer.lock] and not newer.lock.is_released
        core.commit(newer, "v2")
        assert older.value == "v2"
        core.assert_at_rest()

    def test_a_commit_that_was_sent_ends_the_flight_all_the_same(self, core):
        a, b = core.loading(), core.call()
        a.returns("v1")
        a.cancel()
        assert b.is_waiting and core.asked == ["commit k"]
        core.answer("commit", Verdict.CURRENT)
        assert (a.task.cancelled(), b.value) == (True, "v1")
        core.assert_at_rest()

    def test_a_waiter_leaves_the_load_alone(self, core):
        a, b, c = core.loading(), core.call(), core.call()
        c.cancel()
        core.commit(a, "v1")
        assert b.value == "v1"
        core.assert_at_rest()

    def test_a_waiter_cancelled_with_its_leader_is_passed_over(self, core):
        a, c, b = core.loading(), core.call(), core.call()
        with core.at_once():
            a.cancel()
            b.cancel()
        assert core.grant(c).is_loading

    def test_a_successor_cancelled_before_it_wakes_passes_the_lead_on(self, core):
        a, c, b = core.loading(), core.call(), core.call()
        with core.at_once():
            a.cancel()
            core.loop.call_soon(b.task.cancel)
        assert b.task.cancelled() and core.grant(c).is_loading

    def test_in_the_queue_for_a_slot(self, core):
        a = core.loading("other")
        core.miss().cancel()
        core.commit(a, "v1")
        core.assert_at_rest()

    def test_just_as_a_slot_is_handed_over(self, core):
        a, b = core.loading("other"), core.miss()
        with core.at_once():
            a.cancel()
            core.loop.call_soon(b.task.cancel)
        core.assert_at_rest()

    def test_a_refresh_that_asks_for_the_lock(self, core):
        core.refresh().cancel()
        assert core.store.locks[0].is_released
        core.assert_at_rest()


def test_loads_that_start_within_a_second_share_a_timer_and_keep_their_locks(new_core):
    core, callers = new_core(lock_ttl=6, max_loads=10), []
    for number in range(10):
        callers.append(core.loading(f"k{number}"))
        core.run(0.1)
    assert len({caller.loads[0]._alarm for caller in callers}) == 1
    for turn in range(1, 6):  # Each is renewed within a third of `lock_ttl`, for all of it.
        core.run(1.05 if turn == 1 else 2.02)
        assert [caller.lock.renewals for caller in callers] == [[6] * turn] * 10
    assert not any(caller.lock.is_released for caller in callers)


class TestMaxWaitAfterAnUnheardCommit:
    """As with `run_until_complete`, which stops its loop once the caller has its value."""

    @pytest.fixture
    def core(self, new_core):
        core = new_core(max_wait=1, waits=False)
        self.stopped = core.new_loop()
        with core.at_once():
            caller = core.call("first", loop=self.stopped)
            for kind in ("look", "acquire"):
                self.stopped.run_for(0)
                core.answer(kind)
            self.stopped.run_for(0)
            caller.returns("v1")
            self.stopped.run_for(0)
        assert (caller.value, core.asked) == ("v1", ["commit first"])
        core.run(3600)
        return core

    def test_it_holds_while_that_loop_is_stopped(self, core):
        _, waiter = core.loading(), core.call()
        core.run(1.1)
        assert type(waiter.error) is Overloaded

    def test_it_holds_soon_after_that_loop_has_gone_on(self, core):
        core.answer("commit", Verdict.CURRENT)
        self.stopped.run_for(60)
        _, waiter = core.loading(), core.call()
        core.run(1.1)
        assert type(waiter.error) is Overloaded


class TestTakeover:
    @pytest.fixture
    def core(self, new_core):
        return new_core(lock_ttl=6, takeover=9, max_loads=1)

    def test_the_lock_is_renewed_until_then_and_no_longer(self, core):
        a = core.loading()
        core.run(11.5)
        assert a.lock.renewals == pytest.approx([6, 5, 3, 1, 0, 0], abs=0.05)  # each alarm may be 10 ms late

    @pytest.mark.parametrize(("is_used", "limit"), [(True, 8), (False, 1)])
    def test_a_long_load_is_wasted_only_if_nobody_uses_it(self, new_core, is_used, limit):
        core = new_core(lock_ttl=6, takeover=9, max_loads=8)
        for _ in range(48):
            a = core.loading()
            core.run(10)
            core.commit(a, "v", Verdict.OUTDATED) if is_used else a.cancel()
        assert (core.stats.limit, core.stats.running) == (limit, 0)

    @pytest.mark.parametrize(
        ("took", "queued", "one_ends", "limit"),
        [
            (0.1, 16, False, 4),
            (None, 16, False, 8),
            (8, 16, False, 8),
            (0.1, 0, False, 8),
            (0.1, 16, True, 8),
        ],
        ids=["hangs", "never answered", "always slow", "nobody queues", "still answers"],
    )
    def test_a_quick_function_that_hangs_makes_less_room(self, new_core, took, queued, one_ends, limit):
        core = new_core(lock_ttl=6, takeover=9, max_loads=8)
        if took is not None:
            earlier = core.loading("earlier")
            core.run(took)
            core.commit(earlier, "v")
        first, *_ = [core.loading(f"hung{number}") for number in range(8)]
        for number in range(queued):
            core.miss(f"queued{number}")
        core.run(1)
        if one_ends:
            core.commit(first, "v")
        core.run(8.5)
        assert core.stats.limit == limit
        assert sum(each.startswith("acquire queued") for each in core.asked) == min(queued, limit)

    def test_the_newest_waiter_loads_under_a_new_lock(self, core):
        a, b, c = core.loading(), core.call(), core.call()
        core.run(8.9)
        assert not core.asked
        core.run(0.2)
        core.grant(c)
        assert a.is_loading and c.is_loading and c.lock is not a.lock
        core.commit(c, "v2")
        assert b.value == "v2"
        a.cancel()
        core.assert_at_rest()

    def test_the_first_load_serves_the_waiters_if_it_still_ends_first(self, core):
        a, b, c = core.loading(), core.call(), core.call()
        core.run(10)
        core.grant(c)
        core.commit(a, "v1")
        assert b.value == "v1" and not c.lock.is_released

    @pytest.mark.parametrize(
        "end",
        [
            lambda core, a: a.cancel(),
            lambda core, a: a.raises(OSError()) or a.error,
            lambda core, a: core.commit(a, "v1", Verdict.OUTDATED),
        ],
        ids=["cancelled", "failed", "outdated"],
    )
    def test_a_leader_that_was_replaced_does_no_harm(self, core, end):
        a, b, c = core.loading(), core.call(), core.call()
        core.run(10)
        core.grant(c)
        end(core, a)
        assert b.is_waiting and not core.asked and not c.lock.is_released
        core.commit(c, "v2")
        assert b.value == "v2"
        core.assert_at_rest()

    def test_the_first_load_does_not_overwrite_its_successors_value(self, core):
        a, b = core.loading(unshared=Verdict.LOCAL), core.call()
        core.run(10)
        core.grant(b, unshared=Verdict.LOCAL).returns("v2")
        a.returns("v1")
        assert core.in_memory() == "v2"


class TestOtherThreads:
    @pytest.fixture
    def theirs(self, core):
        """A loop in which a leader is asking for the lock of "k"."""
        loop = core.new_loop()
        core.call(loop=loop)
        loop.run_for(0)
        core.answer("look")
        loop.run_for(0)
        assert core.asked == ["acquire k"]
        return loop

    def test_nobody_waits_for_a_leader_whose_loop_has_stopped(self, core, theirs):
        core.miss()
        assert core.asked == ["acquire k"] * 2

    def test_a_waiter_times_a_leader_whose_loop_is_blocked(self, core, theirs):
        theirs.is_blocked = True
        core.call()
        core.run(30)
        assert core.asked == ["acquire k"]
        core.run(2)
        core.answer("look")
        assert core.asked == ["acquire k"] * 2


class TestMaxLoads:
    @pytest.fixture
    def core(self, new_core):
        return new_core(max_loads=1)

    def test_a_queued_leader_asks_for_no_lock_until_a_loader_ends(self, core):
        a = core.loading("a")
        core.miss("b")
        assert not core.asked
        a.returns("v1")
        assert core.asked == ["commit a", "acquire b"]

    def test_waiting_for_another_process_takes_no_slot(self, core):
        core.miss("a")
        core.answer("acquire", HELD)
        assert core.loading("b").is_loading

    def test_a_stale_value_is_served_rather_than_queued_for(self, core):
        core.loading("a")
        assert core.miss(found=core.entry("v1", fresh=-1, stale=30)).value == "v1"

    def test_a_nested_load_takes_no_slot(self, core):
        assert core.loading("b", inside=core.loading("a")).is_loading

    def test_a_queued_leader_goes_ahead_once_a_load_waits_for_it(self, core):
        a, b = core.loading("a"), core.miss("b")
        inner = core.call("b", inside=a)
        core.commit(core.grant(b), "v1")
        assert inner.value == "v1"
        a.cancel()
        core.assert_at_rest()

    def test_and_so_does_its_successor(self, core):
        a, b = core.loading("a"), core.miss("b")
        core.call("b", inside=a)
        c = core.call("b")
        b.cancel()
        assert core.grant(c).is_loading

    def test_a_loader_that_wants_its_own_key_is_refused(self, core):
        inner = core.loading("b", inside=core.loading("a"))
        assert isinstance(core.call("a", inside=inner).error, RecursionError)


class TestNoLockIsLeftOrHeldInVain:
    def test_after_the_load_that_it_replaced_has_ended_the_flight(self, core):
        a, b = core.loading(), core.call()
        core.run(31)
        core.grant(b)
        core.commit(a, "v1")
        b.raises(OSError())
        assert b.lock.is_released

    def test_while_a_successor_queues_for_a_slot(self, new_core):
        core = new_core(max_loads=1)
        a, _, queued = core.loading(), core.call(), core.miss("other")
        a.cancel()
        assert a.lock.is_released and core.grant(queued, "other").is_loading

    def test_by_a_holder_that_passes_it_on_without_end(self, core):
        core.miss()
        for _ in range(3):
            assert core.answer("acquire", HELD).mode is Mode.LOCK
            if core.asked == ["wait k"]:
                core.run(31)
                core.answer("wait")
            core.answer("look")
        assert core.question("acquire").mode is Mode.UNLOCKED
