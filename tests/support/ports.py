"""Loopback ports that stay ours while their server is down."""

import socket
import sys
from contextlib import ExitStack, contextmanager, suppress

HOST = "127.0.0.1"


@contextmanager
def reserved_port(*, also_at_offset=None):
    """Yield a free port, which refuses connections until a server of ours listens on it."""
    for _ in range(100):
        with ExitStack() as held:
            port = _hold(held, 0)
            if also_at_offset:
                try:
                    _hold(held, port + also_at_offset)
                except (OSError, OverflowError):
                    continue
            if sys.platform != "linux":
                held.close()  # Only Linux lets a server listen on a port that another socket holds.
            yield port
            return
    raise RuntimeError(f"found no two free ports that are {also_at_offset} apart")


def is_listening(port):
    with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
        return True
    return False


def _hold(held, port):
    holder = held.enter_context(socket.socket())
    holder.bind((HOST, port))
    # Set only now, so that the bind above fails on a port that another holder has.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder.getsockname()[1]
