"""The settings that decide whose rows a connection sees, from the text of the statements that change them.

Those are the role, the `search_path`, and custom ones such as `app.tenant`, which row security reads. Where
a value cannot be read from the statement, it is unknown, and so counts as one that may be chosen later.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from uuid import UUID

from asyncguard._core.context.choices import CUSTOM, LATER, SETTING, note_use
from asyncguard._core.context.transactions import NO_CHOICE, Choice
from asyncguard._sql.statements import Statement
from asyncguard._tokens import tick

ANY_NAME = "*.*"
UNKNOWN = "?"
_LEFT = "left over: "

_TOKEN = re.compile(
    r"""--[^\n]*+|/\*.*?\*/|E'(?:[^'\\]|\\.|'')*+'|'(?:[^']|'')*+'|"[^"]*+"|%\(\w++\)s|%[s%]|\$\d++|::"""
    r"|[\w@]++|\S",
    re.DOTALL | re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"%\(\w+\)s|%s|\$\d+|\?")
_SET = re.compile(r"(set|reset) (local |session (?!authorization))?((?:[^ ]+ \. )*[^ ]+)")
_NAMES = {"role": "role", "search_path": "search_path", "schema": "search_path"}
_NAMES |= dict.fromkeys(["session", "session_authorization"], "session_authorization")
_CASTS = frozenset({"cast", "(", ")", "::", "as", "text", "varchar", "bool", "boolean", "uuid", "integer"})


class Assignment(NamedTuple):
    name: str
    value: str | None  # None puts back what the connection began with
    is_local: bool = False  # it ends with the transaction


class _Bound(NamedTuple):
    """A parameter, in its placeholder's place among the tokens."""

    value: Any


def assignments(sql: str, parameters: Any) -> Iterator[Assignment]:
    for tokens in _statements(sql, parameters):
        words = [token.lower() if isinstance(token, str) else UNKNOWN for token in tokens]
        if words[:2] == ["discard", "all"]:
            yield from (Assignment(name, None) for name in (ANY_NAME, "role", "session_authorization"))
        elif words[:1] == ["use"]:
            yield Assignment("search_path", repr(tokens))
        elif found := _SET.match(" ".join(words)):
            yield from _of_set(found, tokens[found[0].count(" ") + 1 :])
        for at in range(len(words) - 1):
            if words[at : at + 2] == ["set_config", "("]:
                is_sure = words[0] == "select" and {"from", "where", "case"}.isdisjoint(words)
                yield from _of_set_config(_arguments(tokens[at + 2 :]), is_sure=is_sure)


def _statements(sql: str, parameters: Any) -> list[list[Any]]:
    statements: list[list[Any]] = [[]]
    place = 0
    for token in _TOKEN.findall(sql):
        if token == ";":
            statements.append([])
        elif _PLACEHOLDER.fullmatch(token):
            key = token[2:-2] if token[:2] == "%(" else int(token[1:]) - 1 if token[0] == "$" else place
            place += 1
            try:
                statements[-1].append(_Bound(parameters[key]))
            except (LookupError, TypeError):
                statements[-1].append(UNKNOWN)
        elif not token.startswith(("--", "/*")):
            statements[-1].append(token)
    return statements


def _choosing_name(name: str) -> str | None:
    name = name.lower().replace('"', "").replace(" ", "")
    return name if "." in name or (name[:1] == "@" and name[:2] != "@@") else _NAMES.get(name)


def _of_set(found: re.Match[str], rest: list[Any]) -> Iterator[Assignment]:
    verb, scope, name = found.groups()
    if (verb, name) == ("reset", "all"):
        yield Assignment(ANY_NAME, None)
    elif name := _choosing_name(name):
        is_default = verb == "reset" or [str(token).lower() for token in rest[1:]] == ["default"]
        # MySQL takes an expression, which may read anything.
        value = UNKNOWN if "(" in rest or UNKNOWN in rest else repr(rest)
        yield Assignment(name, None if is_default else value, scope == "local ")


def _arguments(tokens: list[Any]) -> list[list[Any]]:
    arguments: list[list[Any]] = [[]]
    depth = 0
    for token in tokens:
        if (depth := depth + (token == "(") - (token == ")")) < 0:
            break
        if token == "," and not depth:
            arguments.append([])
        else:
            arguments[-1].append(token)
    return arguments


def _constant(tokens: list[Any]) -> str:
    match [token for token in tokens if str(token).lower() not in _CASTS]:
        case [_Bound(value)]:
            return str(value) if isinstance(value, str | int | UUID | None) else UNKNOWN
        case [str(text)] if text[0] == "'":
            return text[1:-1].replace("''", "'")
        case [str(text)] if text.isdigit() or text.lower() in ("true", "false"):
            return text
    return UNKNOWN


def _of_set_config(arguments: list[list[Any]], *, is_sure: bool) -> Iterator[Assignment]:
    given, value, scope = map(_constant, arguments) if len(arguments) == 3 else [UNKNOWN] * 3
    if name := ANY_NAME if given == UNKNOWN else _choosing_name(given):
        is_known = is_sure and UNKNOWN not in (given, value, scope)
        yield Assignment(name, repr(value) if is_known else UNKNOWN, scope.lower() in ("true", "t", "on"))


def _kind(name: str) -> str:
    return SETTING if name in _NAMES else CUSTOM


class Settings:
    """Those of one connection. A `SET` is undone by a rollback, and a `SET LOCAL` by a commit too."""

    def __init__(self) -> None:
        self.kept: dict[str, str] = {}  # outside any transaction
        self.changed_at = 0  # a tick
        self._checkout: object = None
        self._since_savepoint: list[Assignment] | None = None
        self.end(is_committed=False)

    def begin(self, checkout: object) -> None:
        """The pool may have reset what an earlier checkout has left, so that differs from a new SET."""
        if checkout is not self._checkout:
            self._checkout, self.changed_at = checkout, 0
            self.kept = {
                name: value if value == UNKNOWN else _LEFT + value.removeprefix(_LEFT)
                for name, value in self.kept.items()
            }
        self.end(is_committed=False)

    def _assign(self, assignment: Assignment) -> None:
        name, value, is_local = assignment
        for values in [self._now] if is_local else [self._now, self._if_committed]:
            if value is not None:
                values[name] = value
            else:  # RESET ALL leaves the role alone.
                everything = values.keys() - {"role", "session_authorization"}
                for each in everything if name == ANY_NAME else [name]:
                    values.pop(each, None)
        if self._since_savepoint is not None:
            self._since_savepoint.append(assignment)
        self.changed_at = tick()
        self._describe()

    def after(self, statement: Statement, made: Iterable[Assignment], *, is_pending: bool) -> None:
        """`is_pending` says whether the database is still in a transaction that can undo them."""
        for assignment in made:
            self._assign(assignment)
            # A loader that chooses may choose otherwise next time, even if its caller had chosen the same.
            note_use(frozenset({(_kind(assignment.name), "")}), 0)
        if not is_pending:
            self.end(is_committed=not statement.rolls_back)
        elif statement.rolls_back:  # to some savepoint
            undone, self._since_savepoint = self._since_savepoint or [], []
            for name, _, is_local in undone:
                self._assign(Assignment(name, UNKNOWN, is_local))
        elif statement.saves:
            self._since_savepoint = self._since_savepoint or []

    def on_error(self) -> None:
        """PostgreSQL may now answer COMMIT by rolling back."""
        for name, _ in self._if_committed.items() ^ self.kept.items():
            self._if_committed[name] = UNKNOWN

    def end(self, *, is_committed: bool) -> None:
        if is_committed:
            self.kept = self._if_committed
        self._now: dict[str, str] = dict(self.kept)
        self._if_committed: dict[str, str] = dict(self.kept)
        self._since_savepoint = None
        self._describe()

    def _describe(self) -> None:
        self.choice: Choice = NO_CHOICE.union(
            (LATER, "a setting whose value cannot be told from its statement")
            if value == UNKNOWN
            else (_kind(name), f"{name}={value}")
            for name, value in self._now.items()
        )
