"""Watching PostgreSQL.

A statement trigger on each table sees every write: cascades, upserts and other programs' too. It tells the
writer by a notice, so that `commit()` can invalidate before it returns. It also leaves a row in an outbox,
for the case that the writer is another program, or dies.
"""
