"""Calling the app for a response that others may be waiting for. Start at fill.py."""
