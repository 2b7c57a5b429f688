"""Benchmarks. `python -m benchmarks` times eager, Inductor and this compiler side by side."""
