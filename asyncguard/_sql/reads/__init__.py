"""Which rows a query reads. Start at `reader.py`."""
