"""This process's copies of entries. Start at `tier.py`."""
