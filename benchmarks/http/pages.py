"""The paths of the app. Every cache is told to cover those under `/cached/`."""

from benchmarks import values

SMALL = "/cached/small"
LARGE = "/cached/large"
SLOW = "/cached/slow"
ME = "/cached/me"
SESSION = "/cached/session"
UNCACHEABLE = "/cached/uncacheable"
NO_RULE = "/plain"
CALLS = "/calls"

_ONE_KB = values.rows(1, count=12)
PAGES = {SMALL: _ONE_KB, UNCACHEABLE: _ONE_KB, NO_RULE: _ONE_KB, LARGE: values.rows(1, count=1030)}
