"""The cap on loads at once: a fair semaphore that all threads and event loops share."""

import threading
from collections import OrderedDict

from asyncguard._engine.waiter import Waiter


class Slots:
    def __init__(self, size: int) -> None:
        self.size = size
        self._free = size
        self._queue: OrderedDict[Waiter[bool], None] = OrderedDict()
        self._lock = threading.RLock()

    def try_take(self) -> bool:
        with self._lock:
            if not self._free:
                return False
            self._free -= 1
            return True

    async def take(self) -> None:
        with self._lock:
            if self.try_take():
                return
            waiter: Waiter[bool] = Waiter()
            self._queue[waiter] = None
        try:
            await waiter.future
        except BaseException:
            with self._lock:
                self._queue.pop(waiter, None)
                if waiter.outcome:
                    self.give_back()
            raise

    def give_back(self) -> None:
        with self._lock:
            while self._queue:
                waiter, _ = self._queue.popitem(last=False)
                if waiter.is_waiting:
                    waiter.wake(True)
                    return
            self._free += 1
