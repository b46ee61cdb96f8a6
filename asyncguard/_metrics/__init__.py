"""What stands behind `asyncguard.prometheus` and `asyncguard.opentelemetry`. Start at `table.py`."""
