"""Turns results into tables, charts and the benchmarks page."""
