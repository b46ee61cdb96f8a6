"""Databases.

With no set-up, the core is told of the application's transactions: start at `connections.py`.
With `watch`, it is told what each load reads and what each commit writes: start at `watch.py`.

`activation.py`, `arguments.py` and `drivers.py` are always imported, and so must not import SQLAlchemy.
"""
