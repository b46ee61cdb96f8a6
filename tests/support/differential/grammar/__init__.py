"""Queries and writes that are drawn from a grammar, so that no list of cases limits what is compared."""
