"""Reaching another thread, which may be gone or impossible to start; and handlers for a fork."""

import _thread
import asyncio
import contextlib
import os
import select
import threading
from collections.abc import Callable
from typing import Any

# Windows has no fork.
at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **handlers: None)


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # it is closed
        loop.call_soon_threadsafe(callback, *args)


def green_threads() -> str | None:
    """The library, if any, that has patched what a portal needs: threads, or waiting for sockets."""
    for function in (_thread.start_new_thread, select.select):
        if (module := function.__module__ or "").startswith(("gevent.", "eventlet.")):
            return module.partition(".")[0]
    return None


def start_thread(target: Callable[..., object], *args: Any) -> threading.Thread | None:
    """None if Python refuses, as some versions do in an `atexit` handler."""
    thread = threading.Thread(target=target, args=args, name="asyncguard", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread
