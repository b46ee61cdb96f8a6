from contextlib import ExitStack


class Service:
    """Runs inside `with`. What it puts on `_cleanup` is released afterwards, even if `start` fails."""

    def __init__(self):
        self._cleanup = ExitStack()

    def start(self):
        raise NotImplementedError

    def close(self):
        self._cleanup.close()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info):
        self.close()
