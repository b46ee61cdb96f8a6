"""A small shop on Starlette and SQLite. `catalog.py` and `app.py` hold all of its caching."""
