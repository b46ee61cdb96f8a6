"""`watch`: a load takes the tags of what it reads, and a commit invalidates the tags of what it wrote.

`hooks.py` brings each statement of a load to `loads.py`, which gives it its tags. Triggers (`sqlite.py` and
`postgres/`) report each write to `watcher.py`. A table needs no `settle`, as the commit always precedes the
invalidation. Only a replica can still give the former row.
"""
