"""`watch`: a load takes the tags of what it reads, and a commit invalidates the tags of what it wrote.

A load takes a tag's token *before* its statement runs (`loads.py`). So a commit either comes first and is
seen by the statement, or comes later and changes the token (`writes.py`). A table needs no `settle`, as the
commit always precedes the invalidation. Only a replica can still give the former row.

`watcher.py` puts the parts together, and `hooks.py` brings it the statements of loads.
`database.py` says what `sqlite.py` and `postgres/` must provide.
"""
