"""Following the transactions of SQLAlchemy and Django, on any database. Start at `state.py`."""
