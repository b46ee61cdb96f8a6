"""Whole workloads in real time."""
