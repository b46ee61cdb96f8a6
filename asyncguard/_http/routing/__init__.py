"""Which rule a request belongs to, and what the app's routes say about it."""
