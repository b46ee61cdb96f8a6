"""From the text that a driver gets to a tree, or to nothing where the parser cannot be trusted with it."""

import logging
import re
from collections import Counter
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from sqlglot import Dialect, TokenType, exp

Place: TypeAlias = int | str  # of a value among the driver's parameters
Places: TypeAlias = tuple[tuple[Place, ...], ...]  # for each name in a `Shape`

PARAMETER = "asyncguard_parameter_"

_STEPS_PER_TOKEN = 30  # Ordinary statements take under 5.
_QUOTED = r"""--[^\n]*+|/\*.*?\*/|'[^']*+'|"[^"]*+"|"""
_QUOTED_IN_SQLITE = _QUOTED + r"`[^`]*+`|\[[^\]]*+\]|"
_PERCENT = r"%%|(?P<mark>%)(?:\((?P<name>[^)]++)\))?[sbt]"  # These drivers take no notice of quotes.
_PLACEHOLDERS = {
    "format": _PERCENT,
    "named": _QUOTED_IN_SQLITE + r"(?P<mark>:)(?P<name>\w++)",
    "numeric": _QUOTED_IN_SQLITE + r"(?P<mark>:)(?P<number>\d++)",
    "numeric_dollar": _QUOTED + r"(?<![\w$])(?P<mark>\$)(?P<number>\d++)",
    "pyformat": _PERCENT,
    "qmark": _QUOTED_IN_SQLITE + r"(?P<mark>\?)(?P<number>\d++)?",
}
# A NUL, which no driver takes, stands for each placeholder.
_LISTS = re.compile(r"(\bIN\s*+\()(\0((?:::[\w ]++(?:\(\d++\))?)?)(?:,\s*+\0\3)*+)(?=\))|\0", re.IGNORECASE)

_LONGEST_OUTLINED = 30_000
# A quote that is not closed, or that may be escaped, hides all the rest.
_VALUES = re.compile(
    r"""(?P<name>(?<=\.)"\w++"|"\w++"(?=\.))|--[^\n]*+|/\*.*?(?:\*/|\Z)|'[^'\\]*+'|"[^"]*+"|['"].*+"""
    r"|\$(?:[^\W\d]\w*+)?\$.*+|%(?:\(\w++\))?s|\$?\b\d[\w.]*+",
    re.DOTALL,
)
_OUTPUTS = re.compile(r"\bSELECT [^()]{40,}? FROM ", re.IGNORECASE)

_IS_PARSING = ContextVar("asyncguard.is_parsing", default=False)
logging.getLogger("sqlglot").addFilter(lambda _: not _IS_PARSING.get())


class Shape(NamedTuple):
    """A statement in which each parameter is a name, and a list of them after `IN` is one name.

    So any dialect can parse it, and lists of all lengths are parsed once.
    """

    text: str
    places: Places


class Parsed(NamedTuple):
    tree: Any
    called: frozenset[str]  # by the text, as the parser renames the functions that it knows
    fields: frozenset[str]  # the words after a dot
    lost: frozenset[str]  # the words that are not, each time, in the tree as a name


def shape_of(sql: str, paramstyle: str) -> Shape:
    places: list[Place] = []
    groups: list[tuple[Place, ...]] = []
    highest = taken = 0

    def mark(found: re.Match[str]) -> str:
        nonlocal highest
        if not found["mark"]:
            return "%" if found[0] == "%%" else found[0]
        if found.lastgroup == "name":
            places.append(found["name"])
        else:
            number = int(found["number"]) if found.lastgroup == "number" else highest + 1
            highest = max(highest, number)
            places.append(number - 1)
        return "\0"

    def name(found: re.Match[str]) -> str:
        nonlocal taken
        start, taken = taken, taken + found[0].count("\0")
        groups.append(tuple(places[start:taken]))
        return f"{found[1] or ''} {PARAMETER}{len(groups) - 1} {found[3] or ''}"

    return Shape(_LISTS.sub(name, re.sub(_PLACEHOLDERS[paramstyle], mark, sql, flags=re.S)), tuple(groups))


def is_parameter(node: Any) -> bool:
    return isinstance(node, exp.Column) and not node.table and node.name.startswith(PARAMETER)


def outline(sql: str) -> str:
    """For a person, with no value, which may be a secret, and no list of columns."""
    return _outline(sql[:_LONGEST_OUTLINED])


@lru_cache(maxsize=256)
def _outline(sql: str) -> str:
    text = " ".join(_VALUES.sub(lambda found: found["name"] or "?", sql).split())
    return re.sub(r"\?(?:, \?)++", "?", _OUTPUTS.sub("SELECT ... FROM ", text))


def parse(text: str, dialect_name: str) -> Parsed | None:
    """None unless it is one query, and the tree has all of it."""
    dialect, entered = Dialect.get_or_raise(dialect_name), _IS_PARSING.set(True)
    try:
        tokens = dialect.tokenize(text)
        parser = _parser(dialect, 1000 + _STEPS_PER_TOKEN * len(tokens))
        (tree,) = filter(None, parser.parse(tokens, text))
    except Exception:  # It raises more than its own errors, and none must fail the application's query.
        return None
    finally:
        _IS_PARSING.reset(entered)
    kinds = [token.token_type for token in tokens]
    # It drops arguments, such as the third of `date_trunc`. sqlglot 26 takes `(TABLE users)` for an alias.
    selects = len(list(tree.find_all(exp.Select)))
    if TokenType.TABLE in kinds or kinds.count(TokenType.SELECT) > selects:
        return None
    pairs = list(pairwise(tokens))
    return Parsed(
        tree,
        frozenset(word.text.lower() for word, after in pairs if after.token_type is TokenType.L_PAREN),
        frozenset(word.text.lower() for before, word in pairs if before.token_type is TokenType.DOT),
        _lost_words(tokens, tree),
    )


def _lost_words(tokens: list[Any], tree: Any) -> frozenset[str]:
    words = Counter(token.text.lower() for token in tokens if token.token_type is not TokenType.STRING)
    names = Counter(
        name.name.lower()
        for name in tree.find_all(exp.Identifier)
        if isinstance(name.parent, exp.Column | exp.Table | exp.TableAlias) or name.arg_key == "alias"
    )
    return frozenset(words - names)


def _parser(dialect: Any, steps: int) -> Any:
    try:
        parser = _bounded(dialect.parser_class)(dialect=dialect)
    except TypeError:  # The compiled build, `sqlglot[c]`, allows no subclass.
        return dialect.parser()
    parser.steps_left = steps
    return parser


@cache
def _bounded(parser_class: Any) -> Any:
    """It backtracks: each level of `date(date(...))`, and each JOIN without ON, doubles its time."""

    class Bounded(parser_class):  # type: ignore[misc]
        steps_left = 0

        def _advance(self, times: int = 1) -> None:
            self.steps_left -= 1
            if self.steps_left < 0:
                raise TimeoutError
            super()._advance(times)

    return Bounded
