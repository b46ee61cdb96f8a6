"""Watching PostgreSQL.

Triggers on each table see every write: cascades, upserts and other programs' too. They tell the
writer by a notice, so that `commit()` can invalidate before it returns. They also leave a row in an outbox,
for the case that the writer is another program, or dies.
"""
