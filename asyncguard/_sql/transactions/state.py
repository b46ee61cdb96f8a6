"""What the statements of one transaction have done, whether SQLAlchemy or Django has run them."""

from collections.abc import Sequence
from typing import Any

from asyncguard._core.context.choices import note_lock
from asyncguard._core.context.nesting import always, doubt_loads, is_in_a_load, join
from asyncguard._core.context.transactions import Sender, Transaction
from asyncguard._core.store import Change
from asyncguard._sql.drivers import in_transaction
from asyncguard._sql.statements import Statement
from asyncguard._sql.transactions.functions import Functions
from asyncguard._sql.transactions.resend import Unsent
from asyncguard._sql.transactions.settings import Assignment, Settings


class State(Transaction):
    # Most transactions never change these, and so do not pay for setting them.
    is_dirty = holds_locks = isolation_is_unknown = False
    first_statement = 0  # a tick, which its snapshot is no older than
    followed: Settings | None = None  # those of its connection, once they matter
    unsent: Unsent | None = None

    @property
    def has_written(self) -> bool:
        return (self.is_dirty or self.holds_locks) and self.is_open

    @property
    def chosen_at(self) -> int:
        return 0 if self.followed is None else self.followed.changed_at

    def send_again(self, send: Sender, changes: Sequence[Change]) -> None:
        self.unsent = self.unsent or Unsent()
        self.unsent.add(send, changes)

    def note_write(self) -> None:
        self.is_dirty = True
        join(self)
        if is_in_a_load():
            doubt_loads(self._is_uncommitted)

    def note_text(self, statement: Statement) -> None:
        """Before the statement runs."""
        if statement.writes or self.is_dirty:
            self.note_write()
            if statement.rolls_back:  # A load may have read what this undoes, and the rest may commit.
                doubt_loads(always)
        if statement.locks:
            self._note_lock()
        self.isolation_is_unknown |= statement.sets_isolation

    def note_calls(self, statement: Statement, functions: Functions, raw: Any) -> tuple[Assignment, ...]:
        """After it has run. Gives what they have set."""
        if not statement.functions or statement.alters:
            return ()
        effects = functions.effects(raw, statement.functions)
        if effects.has_written and in_transaction(getattr(raw, "driver_connection", raw)) is not False:
            self.note_write()
        if effects.locks:
            self._note_lock()
        return effects.assignments

    def note_error(self) -> None:
        """PostgreSQL will now answer COMMIT by rolling back, and raise nothing."""
        if self.is_dirty:
            doubt_loads(always)
        if self.followed is not None:
            self.followed.on_error()

    def _note_lock(self) -> None:
        self.holds_locks = True
        join(self)
        note_lock()

    def _is_uncommitted(self) -> bool:
        return self.is_dirty
