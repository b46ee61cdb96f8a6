import pytest

from asyncguard._core.store import Held, Verdict

HELD = Held(b"other", 4)


@pytest.fixture
def core(new_core):
    return new_core(max_loads=1)


def missing(core, *keys):
    batch = core.batch(*keys)
    core.answer("read_many", [None] * len(keys))
    return batch


def test_the_misses_share_one_call_of_the_loader_and_one_slot(core):
    core.miss("memory", found=core.entry("m"))
    batch = core.batch("a", "memory", "store", "b", "a")
    assert core.answer("read_many", [None, core.entry("s"), None, None]).keys == ["a", "store", "b", "a"]
    core.grant(core.grant(batch))
    assert batch.keys == ["a", "b"]
    single = core.call("a")
    batch.returns({"a": 1})
    assert core.asked == ["commit a", "commit b"]
    core.answer("commit", Verdict.CURRENT)
    core.answer("commit", Verdict.CURRENT)
    assert (batch.value, single.value) == ([1, "m", "s", None, 1], 1)
    core.assert_at_rest()


def test_it_loads_what_is_free_before_it_waits(core):
    batch = missing(core, "a", "b")
    core.answer("acquire", HELD, "a")
    core.grant(batch, "b")
    assert batch.keys == ["b"] and not core.asked
    core.commit(batch, {"b": 2})
    core.answer("look", core.entry(1), "a")
    assert batch.value == [1, 2]
    core.assert_at_rest()


def test_each_key_has_its_own_verdict(core):
    batch = core.grant(core.grant(missing(core, "a", "b")))
    core.commit(batch, {"a": 1, "b": 2}, Verdict.OUTDATED)
    core.answer("commit", Verdict.CURRENT)
    assert (batch.value, core.in_memory("a"), core.in_memory("b")) == ([1, 2], None, 2)


def test_it_queues_for_a_slot_with_no_lock_in_hand(core):
    other = core.loading("other")
    missing(core, "a")
    core.answer("look")
    assert not core.asked
    other.cancel()
    core.answer("look")
    assert core.asked == ["acquire a"]


def test_when_a_load_falls_to_it_it_stops_competing_for_the_other_keys(new_core):
    core = new_core()
    a, b = core.loading("a"), core.loading("b")
    b.returns(2)  # which frees a slot
    batch = missing(core, "a", "b")
    a.cancel()
    core.grant(batch, "a")
    assert batch.keys == ["a"]
    core.answer("commit", Verdict.OUTDATED)
    assert b.lock.is_released and not core.asked


@pytest.mark.parametrize("phase", ["one lock", "loader", "one commit"])
def test_cancelled_it_leaves_nothing(core, phase):
    batch = core.grant(missing(core, "a", "b"))
    if phase != "one lock":
        core.grant(batch)
    if phase == "one commit":
        core.commit(batch, {"a": 1, "b": 2})
    batch.cancel()
    if phase == "one commit":
        core.answer("commit", Verdict.CURRENT)
    assert [lock.is_released for lock in core.store.locks] == [True, True]
    core.assert_at_rest()


def test_cancelled_just_as_a_load_falls_to_it_it_leaves_nothing(core):
    batch = missing(core, "a")
    core.answer("acquire", HELD)
    core.answer("look")
    with core.at_once():
        core.grant(batch)
        batch.cancel()
    assert core.stats.loads == 1 and batch.lock.is_released
    core.assert_at_rest()


def test_past_takeover_it_gives_its_slot_to_its_successor(core):
    batch, single = core.grant(missing(core, "a")), core.call("a")
    core.run(31)
    assert core.grant(single).is_loading and batch.is_loading


def test_its_loader_may_not_want_any_of_its_keys(core):
    batch = core.grant(core.grant(missing(core, "a", "b")))
    assert isinstance(core.call("b", inside=batch).error, RecursionError)
