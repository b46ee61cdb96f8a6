"""Rules with no I/O: keys, the codec, lifetimes, HTTP caching and Bloom arithmetic."""
