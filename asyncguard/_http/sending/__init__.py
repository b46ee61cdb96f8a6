"""Answering one client: with a stored page, the app's own response, or 503."""
