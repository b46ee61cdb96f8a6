"""A small forum, many ways to read and write it, and a run that compares cached reads with uncached ones."""
