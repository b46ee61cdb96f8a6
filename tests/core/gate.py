import asyncio


class Gate:
    """A loader that records its calls, and holds each until the test lets it end."""

    def __init__(self):
        self.calls = []
        self._entered = asyncio.Queue()
        self._opened = False

    async def load(self, *args):
        self.calls.append(args)
        if self._opened:
            return self._value
        ending = asyncio.get_running_loop().create_future()
        self._entered.put_nowait(ending)
        return await ending

    async def entered(self):
        """Wait for the next load to begin, and give the future that ends it."""
        async with asyncio.timeout(5):
            return await self._entered.get()

    def open(self, value):
        """Later loads give this value at once."""
        self._opened, self._value = True, value


async def start(*calls):
    """Run the calls as tasks, in order, each up to its first wait."""
    tasks = [asyncio.create_task(call) for call in calls]
    await asyncio.sleep(0)
    return tasks
