"""The states of a load, the verdicts on it, and what an invalidation does to it."""

import pytest

from asyncguard._core.store import Changed, Mode, Resting, Verdict
from asyncguard._tokens import tick

CURRENT, OUTDATED, AWAY, LOCAL = Verdict.CURRENT, Verdict.OUTDATED, Verdict.AWAY, Verdict.LOCAL


def test_a_commit_passes_through_every_state(core):
    a, b = core.loading(), core.call()
    assert (a.state, core.asked) == ("RUNNING", [])
    a.returns("v1")
    assert (a.state, core.asked) == ("COMMITTING", ["commit k"])
    assert b.is_waiting and not a.lock.is_released
    commit = core.answer("commit", CURRENT)
    assert (a.state, a.value, b.value) == ("ENDED", "v1", "v1")
    assert (commit.entry.fresh_until, commit.entry.tokens) == (core.time() + 60, a.lock.tokens)
    assert a.lock.is_released and not commit.announce
    assert (core.stats.loads, core.stats.loads_ended, core.stats.merged) == (1, 1, 1)
    core.assert_at_rest()


def test_a_failure_ends_the_load_and_reaches_every_waiter(core):
    a, b, error = core.loading(), core.call(), OSError()
    a.raises(error)
    assert (a.state, a.error, repr(b.error), core.stats.errors) == ("ENDED", error, repr(error), 1)
    assert a.lock.is_released and not a.lock.is_resting
    core.assert_at_rest()


def test_after_an_unencodable_value_every_waiter_loads_for_itself(core):
    a, b, c = core.loading(), core.call(), core.call()
    a.returns(value := object())
    assert (a.state, a.value, a.lock.is_released) == ("ENDED", value, True)
    assert [question.mode for question in core.store.questions] == [Mode.UNLOCKED] * 2
    assert core.grant(b).is_loading and core.grant(c).is_loading


@pytest.mark.parametrize(
    ("verdict", "memory", "kept", "serves_midway", "unstored"),
    [
        (CURRENT, True, "v1", True, {}),
        (CURRENT, False, None, True, {}),
        (LOCAL, True, "v1", True, {}),
        (AWAY, True, "v1", True, {"Redis away or full": 1}),
        (AWAY, False, None, False, {"Redis away or full": 1}),
        (OUTDATED, True, None, False, {"invalidated": 1}),
    ],
)
def test_the_verdict_decides_who_gets_the_value(new_core, verdict, memory, kept, serves_midway, unstored):
    core = new_core(memory=memory)
    a, early = core.miss(), core.call()
    core.grant(a)
    midway = core.call()
    core.commit(a, "v1", verdict)
    assert (a.value, early.value, core.in_memory(), core.stats.unstored) == ("v1", "v1", kept, unstored)
    if serves_midway:
        assert midway.value == "v1"
    else:
        assert midway.is_waiting and core.asked == ["look k"]


def test_a_caller_that_begins_after_the_commit_was_sent_looks_again(new_core):
    core = new_core(memory=False)
    a = core.loading()
    a.returns("v1")
    late = core.call()
    core.answer("commit", CURRENT)
    core.answer("look", core.entry("v2"))
    assert (a.value, late.value) == ("v1", "v2")


@pytest.mark.parametrize("verdict", [AWAY, LOCAL])
@pytest.mark.parametrize("tag", [None, "t"])
def test_with_no_shared_fence_the_history_voids_a_load(core, verdict, tag):
    a = core.loading(unshared=verdict, tags=["t"])
    midway = core.call(tags=["t"])
    core.invalidate(tag=tag)
    a.returns("v1")
    assert (a.value, core.in_memory(), core.stats.unstored) == ("v1", None, {"invalidated": 1})
    assert midway.is_waiting


def test_a_caller_does_not_wait_for_a_load_that_was_invalidated(core):
    a = core.loading()
    core.invalidate()
    c = core.loading()
    assert len(a.lock.renewals) == 1  # asked at once, so that the lock is freed
    core.commit(a, "v1", OUTDATED)
    d = core.call()
    assert not core.asked and not c.lock.is_released
    core.commit(c, "v2")
    assert (a.value, c.value, d.value, core.in_memory()) == ("v1", "v2", "v2", "v2")
    core.assert_at_rest()


def test_a_load_gives_way_when_a_renewal_finds_it_outdated(core):
    a = core.loading()
    core.run(2)
    a.lock.if_outdated()
    assert a.is_loading and a.lock.is_released
    assert core.loading().lock is not a.lock


def test_a_reply_that_an_invalidation_overtook_is_not_kept(core):
    a = core.call()
    core.invalidate()
    core.answer("look", core.entry("v1"))
    assert (a.value, core.in_memory()) == ("v1", None)


@pytest.mark.parametrize(("delay", "lasts"), [(2, 3), (6, 60)])
def test_what_is_loaded_just_after_an_invalidation_lasts_until_it_settles(new_core, delay, lasts):
    core = new_core(settle=5)
    core.invalidate()
    core.run(delay)
    assert core.commit(core.loading(), "v1").entry.kept_until == core.time() + lasts


def test_the_fence_tells_when_an_invalidation_elsewhere_settles(core):
    a = core.loading()
    a.lock.settles_at = core.time() + 2
    assert core.commit(a, "v1").entry.kept_until == a.lock.settles_at


def test_late_tags_are_guarded_before_the_commit(core):
    core.loading().returns("v1", late_tags=["t"])
    assert core.asked == ["add_tags k"]
    (tag,) = core.answer("add_tags").tags
    assert tag in core.question("commit").entry.tags


@pytest.mark.parametrize(("options", "reason"), [({"max_size": 1}, "too large"), ({"ttl": 0}, "no lifetime")])
def test_a_value_that_cannot_be_stored_is_still_shared(new_core, options, reason):
    core = new_core(**options)
    a, b = core.loading(), core.call()
    assert core.commit(a, "v1").entry is None
    assert (b.value, core.in_memory(), core.stats.unstored) == ("v1", None, {reason: 1})


class TestStaleIfError:
    @pytest.fixture
    def core(self, new_core):
        return new_core(memory=False)

    @pytest.fixture
    def expired(self, core):
        return core.entry("v1", fresh=-1, if_error=30)

    def test_the_former_value_hides_the_error_from_everyone(self, core, expired):
        a, b = core.loading(found=expired), core.miss(found=expired)
        a.raises(OSError())
        assert a.state == "CONCLUDING"
        core.answer("look", expired)
        assert (a.state, a.value, b.value, core.stats.hidden_errors) == ("ENDED", "v1", "v1", 1)
        assert a.lock.is_resting
        core.assert_at_rest()

    def test_not_once_it_was_invalidated(self, core, expired):
        a = core.loading(found=expired)
        a.raises(error := OSError())
        core.answer("look", expired.id.encode())
        assert a.error is error

    def test_not_once_its_window_has_passed(self, core, expired):
        a = core.loading(found=expired)
        core.run(31)
        a.raises(error := OSError())
        assert a.error is error

    def test_not_a_client_error(self, core, expired):
        a, error = core.loading(found=expired), OSError()
        error.status_code = 403
        a.raises(error)
        assert a.error is error

    def test_nobody_loads_while_another_process_rests(self, core, expired):
        a = core.miss(found=expired)
        assert core.answer("acquire", Resting()).mode is Mode.UNLESS_RESTING
        core.answer("look", expired)
        assert (a.value, core.stats.loads) == ("v1", 0)
        core.assert_at_rest()

    def test_the_next_try_is_a_second_later(self, new_core):
        core = new_core()
        core.loading(found=core.entry("v1", fresh=-1, if_error=30)).raises(OSError())
        core.run(0.9)
        assert core.call().value == "v1"
        core.run(0.2)
        assert core.call().is_waiting and core.asked == ["acquire k"]


class TestRefresh:
    def test_readers_keep_the_former_value_meanwhile(self, core):
        core.miss(found=core.entry("v1"))
        a = core.refresh()
        assert core.question("acquire").mode is Mode.FORCE
        core.grant(a)
        assert core.call().value == "v1"
        assert core.commit(a, "v2").announce
        assert core.call().value == "v2"
        core.assert_at_rest()

    def test_it_voids_a_load_under_way(self, core):
        a = core.loading(unshared=LOCAL)
        b = core.grant(core.refresh(), unshared=LOCAL)
        a.returns("v1")
        assert core.in_memory() is None
        b.returns("v2")
        assert core.in_memory() == "v2"

    def test_a_read_on_its_way_cannot_bring_the_former_value_back(self, core):
        a = core.grant(core.refresh())
        core.call()
        core.commit(a, "v2")
        core.answer("look", core.entry("v1"))
        assert core.in_memory() == "v2"

    def test_a_void_one_leaves_a_later_ones_value(self, core):
        core.loading(unshared=LOCAL).returns("v0")
        a = core.grant(core.refresh(), unshared=LOCAL)
        core.grant(core.refresh(), unshared=LOCAL).returns("v2")
        a.returns("v1")
        assert (a.value, core.in_memory()) == ("v1", "v2")

    def test_with_the_store_away_it_becomes_an_invalidation(self, core):
        core.miss(found=core.entry("v1"))
        a = core.grant(core.refresh())
        core.commit(a, "v2", AWAY)
        core.answer("send", False, "k")
        assert (a.value, core.in_memory()) == ("v2", None)

    def test_an_unstorable_value_drops_the_former_one(self, new_core):
        core = new_core(max_size=10)
        core.miss(found=core.entry("v1"))
        assert core.commit(core.grant(core.refresh()), "v" * 20).entry is None
        assert core.in_memory() is None


class TestWhileItOftenMisses:
    @pytest.fixture
    def core(self, new_core):
        core = new_core(memory=False, skips_looks=True, waits=False)
        for key in "ab":
            core.commit(core.loading(key), key)
        return core

    def test_a_miss_waits_for_one_answer(self, core):
        a = core.grant(core.call())
        a.returns("v1")
        assert (a.value, core.asked) == ("v1", ["commit k"])

    def test_the_lock_tells_of_an_entry(self, core):
        a = core.call()
        core.answer("acquire", Changed(core.entry("v1"), tick(), core.time()))
        assert (a.value, core.stats.redis_hits, core.stats.running, core.asked) == ("v1", 1, 0, [])

    def test_others_look_for_themselves_until_the_store_has_answered(self, core):
        a = core.call()
        assert core.miss(found=core.entry("v1", fresh=-1, stale=30)).value == "v1"
        core.grant(a)
        assert core.call().is_waiting and not core.asked

    def test_a_leader_with_waiters_stays_for_the_verdict(self, core):
        a, b = core.grant(core.call()), core.call()
        a.returns("v1")
        assert a.is_waiting
        core.answer("commit", CURRENT)
        assert (a.value, b.value) == ("v1", "v1")

    def test_a_hit_does_not_queue_for_a_slot(self, core):
        for key in "cd":
            core.grant(core.call(key))
        assert core.miss(found=core.entry("v1")).value == "v1"


def test_a_reply_that_was_long_on_its_way_leaves_a_copy_for_the_rest_of_memory_ttl(core):
    core.call()
    core.run(4)
    core.answer("look", core.entry("v1"))
    assert core.in_memory() == "v1"
    core.run(1.1)
    assert core.in_memory() is None
