"""What users call: the cache, the decorators, the middleware and the tools."""
