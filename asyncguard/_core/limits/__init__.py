"""How many loads run at once, and how long callers wait. Start at `slots.py`."""
