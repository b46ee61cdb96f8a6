"""Random tokens for locks, fences and tags, and a counter that orders events in a process."""

import itertools
import random

from asyncguard._threads import at_fork

TOKEN_LENGTH = 16

# Our own generator: an application's random.seed() must not give two processes the same tokens.
_random = random.Random()
at_fork(after_in_child=_random.seed)

random_share = _random.random

# Unlike a clock, this never gives two events the same reading.
tick = itertools.count(1).__next__

# Made of iterators, as each load takes three and a Python function would cost twice as much.
_numbers = map(_random.getrandbits, itertools.repeat(TOKEN_LENGTH * 4))
new_token = map(bytes.hex, map(int.to_bytes, _numbers, itertools.repeat(TOKEN_LENGTH // 2))).__next__


def new_tokens(count: int) -> list[str]:
    size = TOKEN_LENGTH // 2
    return _random.randbytes(size * count).hex(" ", size).split()


def split_tokens(joined: bytes) -> list[bytes]:
    return [joined[start : start + TOKEN_LENGTH] for start in range(0, len(joined), TOKEN_LENGTH)]
