"""Staying in touch with Redis: breakers, messages, and queued invalidations. Start at `link.py`."""
