"""Lua scripts. A file is the body of a function for one item; one EVAL runs it for many items.

Its `-- KEYS:` and `-- ARGV:` lines name the parameters, and `-- USES:` a file of shared functions.
`-- GETS: token` gives it a random token that is new for each EVAL, and `-- GETS: run_id` that of
the server.
"""

import itertools
import re
from collections.abc import Callable
from functools import cached_property
from hashlib import sha1
from pathlib import Path
from typing import Any

from asyncguard._bloom.bitmap import CHANGES_PER_STEP
from asyncguard._redis import replies

_FOLDER = Path(__file__).with_name("scripts")
_FRAME = """{shared}
local function item({parameters})
{body}
end
local replies = {{}}
for i = 0, #KEYS / {key_count} - 1 do
local ok, reply = pcall(item, {values})
if not ok and type(reply) ~= 'table' then reply = {{err = 'ERR ' .. reply}} end
replies[i + 1] = reply or 0
end
return replies"""

_ranks = itertools.count()


class Script:
    """Within a pipeline, scripts run in the order in which they are defined below."""

    def __init__(
        self,
        name: str,
        fits: Callable[[Any], bool],
        *,
        most_items: int = 200,
        goes_first: bool = False,
    ) -> None:
        self.name = name
        self.fits = fits
        self.rank = next(_ranks)
        self.most_items = most_items
        self.goes_first = goes_first  # even of commands to other nodes

    @cached_property
    def _text(self) -> str:
        return _read(self.name)

    @cached_property
    def wants_run_id(self) -> bool:
        return self._declared("GETS") == ["run_id"]

    @cached_property
    def wants_token(self) -> bool:
        return self._declared("GETS") == ["token"]

    @cached_property
    def source(self) -> bytes:
        keys, args = self._declared("KEYS"), self._declared("ARGV")
        values = [f"KEYS[i * {len(keys)} + {n + 1}]" for n in range(len(keys))]
        values += [f"ARGV[i * {len(args)} + {n + 1}]" for n in range(len(args))]
        shared = [f"local {name} = ARGV[#ARGV]" for name in self._declared("GETS")]
        shared += map(_read, self._declared("USES"))
        text = _FRAME.format(
            shared="\n".join(shared),
            parameters=", ".join(keys + args),
            body=self._text,
            key_count=len(keys),
            values=", ".join(values),
        )
        return _compact(text)

    @cached_property
    def sha(self) -> bytes:
        return sha1(self.source, usedforsecurity=False).hexdigest().encode()

    def _declared(self, kind: str) -> list[str]:
        line = re.search(rf"(?m)^-- {kind}: (.*)$", self._text)
        return line[1].split(", ") if line else []


class WholeScript(Script):
    """Its file is the whole script, for one item with any number of keys. It returns a list of one."""

    @cached_property
    def source(self) -> bytes:
        return _compact("\n".join([*map(_read, self._declared("USES")), self._text]))


def _compact(text: str) -> bytes:
    return re.sub(r"(?m)^\s+|\s*--.*$", "", text).encode()


def _read(name: str) -> str:
    return (_FOLDER / f"{name}.lua").read_text("utf-8")


LOG_TAG = Script("invalidations/log_tag", replies.text, goes_first=True)
LOG_DATA = Script("invalidations/log_data", replies.text, goes_first=True)
ADD_MEMBERS = Script("filters/add_members", replies.number, most_items=CHANGES_PER_STEP)
DELETE = Script("invalidations/delete", replies.number)
REPLACE = Script("invalidations/replace", replies.number)
INVALIDATE_KEY = Script("invalidations/invalidate_key", replies.number)
INVALIDATE_TAG = Script("invalidations/invalidate_tag", replies.number)
CHANGE_FAMILIES = WholeScript("invalidations/change_families", replies.number)
INVALIDATE_ALONE = WholeScript("invalidations/invalidate_alone", replies.number)
RELEASE = Script("loads/release", replies.number)  # before the same key is asked for again
CLAIM = Script("loads/claim", replies.claim)
CLAIM_MANY = WholeScript("loads/claim_many", replies.text, most_items=1)
RENEW = Script("loads/renew", replies.number)
COMMIT = Script("loads/commit", replies.number)
COMMIT_MANY = WholeScript("loads/commit_many", replies.text, most_items=1)
HOLD_TAG = Script("loads/hold_tag", replies.token_and_number)
PIN = Script("loads/pin", replies.token_or_zero)
HOLD_PIN = Script("loads/hold_pin", replies.token_and_number)
READ_TAG_LOG = Script("loads/read_tag_log", replies.number)
DATA_POSITION = Script("invalidations/log_data", replies.text)
READ_DATA_LOG = WholeScript("loads/read_data_log", replies.array)
TAKE_TURN = Script("background/take_turn", replies.number)
TEND_STREAM = Script("background/tend_stream", replies.array)
PROBE = Script("filters/probe", replies.verdicts, most_items=1)
BEGIN_BUILD = Script("filters/begin_build", replies.build)
CONTINUE_BUILD = Script("filters/continue_build", replies.number, most_items=1)
STOP_KEEPING = Script("background/stop_keeping", replies.number)
MERGE_REFRESH = Script("background/merge_refresh", replies.two_texts)
