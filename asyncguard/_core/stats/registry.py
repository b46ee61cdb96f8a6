"""A cache's policies, each for as long as it is in use, and their counts, which outlive them."""

import threading
import weakref
from collections import defaultdict

from asyncguard._bounded import BoundedDict
from asyncguard._core.policy import Policy
from asyncguard._core.stats.counters import Counters, total
from asyncguard._core.stats.records import LoaderStats

_MOST_ENDED_NAMES = 1000


class Registry:
    """No total falls when a function is collected, as a metrics system would take that for a restart."""

    def __init__(self) -> None:
        self._policies: dict[weakref.ref[Policy], tuple[str, Counters]] = {}
        # The collector may run while the mutex is held, so it only leaves word here.
        self._collected: list[weakref.ref[Policy]] = []
        self._ended = BoundedDict[str, Counters](_MOST_ENDED_NAMES)
        self._mutex = threading.RLock()

    def add(self, policy: Policy) -> None:
        with self._mutex:
            self._sum_up_collected()
            self._policies[weakref.ref(policy, self._collected.append)] = policy.name, policy.counters

    def living(self) -> list[Policy]:
        """Of a copy, as a loop would raise if another thread declared a function."""
        return [policy for ref in list(self._policies) if (policy := ref()) is not None]

    def totals(self) -> dict[str, LoaderStats]:
        with self._mutex:
            self._sum_up_collected()
            groups = {name: [counters] for name, counters in self._ended.items()}
            for name, counters in list(self._policies.values()):
                groups.setdefault(name, []).append(counters)
            limits = defaultdict(set)
            for policy in self.living():
                limits[policy.name].add(policy.limit)
            return {name: total(group, limits[name]) for name, group in sorted(groups.items())}

    def reset(self) -> None:
        with self._mutex:
            living = self.living()  # first, so that one which is collected meanwhile is not passed over
            self._sum_up_collected()
            self._ended.clear()
            for policy in living:
                policy.reset()

    def forget_mutex(self) -> None:
        """In the child of a fork, which lacks the thread that may have held it."""
        self._mutex = threading.RLock()

    def _sum_up_collected(self) -> None:
        while self._collected:
            name, counters = self._policies.pop(self._collected.pop())
            (self._ended.get(name) or self._ended.put(name, Counters())).add(counters)
