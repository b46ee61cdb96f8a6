"""Databases.

transactions/  With no set-up, tells the core of the application's transactions.
reads/         From the text of a query to the tags of what it reads. No I/O.
watch/         With `watch`, gives each load those tags, and invalidates them at each commit.

The files beside this one are shared by them. The rest of the package imports `activation.py` and
`arguments.py`, which so must not import SQLAlchemy.
"""
