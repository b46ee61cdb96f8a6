"""asyncguard beside its peers. `python -m benchmarks` runs the scorecard."""
