"""Speed tests and fault drills for caches of HTTP responses."""
