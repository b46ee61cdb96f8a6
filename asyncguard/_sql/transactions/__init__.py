"""Following the transactions of SQLAlchemy, on any database. Start at `connections.py`."""
