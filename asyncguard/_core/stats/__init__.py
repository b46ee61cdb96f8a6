"""What a user is told: statistics, spans, warnings and `inspect`. Start at `records.py`."""
