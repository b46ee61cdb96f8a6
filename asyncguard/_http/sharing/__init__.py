"""Who may share a response, with no I/O. Start at decision.py."""
