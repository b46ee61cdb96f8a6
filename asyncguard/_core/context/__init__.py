"""What surrounds a call: other loads, transactions and a partition. Start at `nesting.py`."""
