"""Speed tests and fault drills for caches of functions."""
