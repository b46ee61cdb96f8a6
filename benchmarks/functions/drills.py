"""Fault drills for the function caches."""

import time
from datetime import datetime
from decimal import Decimal
from functools import partial
from uuid import UUID
from zoneinfo import ZoneInfo

from benchmarks.adapters import SETUPS
from benchmarks.drill import Drill, count_of
from benchmarks.results import Outcome
from tests.support import RedisServer

from .application import application
from .stampede import StampedeRow, stampede

_TYPED_VALUES = {
    "tuple": (1, 2),
    "set": {1, 2},
    "Decimal": Decimal("9.90"),
    "UUID": UUID(int=7),
    "zoned datetime": datetime(2024, 3, 1, 12, tzinfo=ZoneInfo("Europe/Paris")),
}


def _stampede(setup, redis):
    played = stampede(setup, redis, rounds=1)
    return _loads_outcome(played.loads, played.failed_calls, safe=played.loads == 1)


def _first_caller_cancelled(setup, redis):
    with application(setup, redis) as app:
        served = app.ask("cancel_first_of", 10)
    return Outcome(f"{served} of 9 served", served == 9)


def _invalidation_during_load(setup, redis):
    with application(setup, redis) as writer, application(setup, redis) as reader:
        writer.ask("update_during_load", "new")
        reader.ask("write", "new")
        rows = {reader.ask("read", 1), writer.ask("read", 1)}
    return Outcome("new value", True) if rows == {"new"} else Outcome("old value", False)


def _invalidation_during_outage(setup, redis):
    with application(setup, redis) as writer:
        writer.ask("read", 1)
        redis.save()
        redis.kill()
        raised = writer.ask("try_to_invalidate", 1)
        redis.start()
        time.sleep(3)
        with application(setup, redis) as reader:
            reader.ask("write", "new")
            row = reader.ask("read", 1)
    return Outcome(f"raised {raised}; {row} value" if raised else f"{row} value", row == "new")


def _calls_after(fault, setup, redis):
    with application(setup, redis) as app:
        app.ask("read", 0)
        fault(redis)
        started = time.monotonic()
        right = sum(app.ask("read", user_id) == "old" for user_id in range(1, 6))
        return Outcome(f"{right} answered in {time.monotonic() - started:.1f} s", right == 5)


def _junk(setup, redis):
    with application(setup, redis) as writer, application(setup, redis) as reader:
        writer.ask("read", 1)
        for key in redis.client.scan_iter(_type="string"):
            redis.client.set(key, b"\xff\x00 not an entry", keepttl=True)
        loads_ended, _, failed_calls = reader.ask("crowd", 1, 50, 0.1)
    return _loads_outcome(len(loads_ended), failed_calls)


def _value_changed(setup, redis):
    with application(setup, redis) as app:
        seen_by = app.ask("change_own_value")
    return Outcome(f"seen by {' and '.join(seen_by)} callers" if seen_by else "seen by nobody", not seen_by)


def _types(setup, redis):
    changed, not_stored = [], []
    with application(setup, redis) as writer, application(setup, redis) as reader:
        for user_id, (name, value) in enumerate(_TYPED_VALUES.items()):
            for process in (writer, reader):
                process.ask("write", value)
            loads_before = reader.ask("loads")
            miss, hit = writer.ask("read", user_id), reader.ask("read", user_id)
            if reader.ask("loads") > loads_before:
                not_stored.append(name)
            elif repr(hit) != repr(miss):
                changed.append(name)
    faults = {"changed": changed, "not stored": not_stored}
    text = "; ".join(f"{', '.join(names)} {fault}" for fault, names in faults.items() if names)
    return Outcome(text or "all equal", not changed)


def _filter_flushed(setup, redis):
    ids = range(100)
    with application(setup, redis) as app:
        app.ask("fill_filter", ids)
        redis.client.flushall()
        rejected = app.ask("rejected_among", ids)
    return Outcome(f"{rejected} rejected", rejected == 0)


def _loads_outcome(loads, failed_calls, *, safe=True):
    failures = f", {count_of(failed_calls, 'call')} failed" if failed_calls else ""
    return Outcome(count_of(loads, "load") + failures, safe and not failed_calls)


_drill = partial(Drill, setups=SETUPS)

DRILLS = (
    _drill("drill-stampede", StampedeRow.title, _stampede, at_once=1),
    _drill("drill-cancel", "The first of 10 callers is cancelled", _first_caller_cancelled),
    _drill("drill-late-store", "Invalidated during a load, then read", _invalidation_during_load),
    _drill(
        "drill-outage",
        "Invalidated during an outage; read by another process 3 s after it",
        _invalidation_during_outage,
    ),
    _drill("drill-killed", "Redis killed, then 5 calls in turn", partial(_calls_after, RedisServer.kill)),
    _drill("drill-frozen", "Redis frozen, then 5 calls in turn", partial(_calls_after, RedisServer.freeze)),
    _drill("drill-junk", "Junk under the key, then 50 callers", _junk),
    _drill("drill-mutation", "A caller changes its value", _value_changed),
    _drill("drill-types", f"A hit against its miss: {', '.join(_TYPED_VALUES)}", _types),
    _drill("drill-filter", "The filter is flushed, then 100 real ids", _filter_flushed),
)
