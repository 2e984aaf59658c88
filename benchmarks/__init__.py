"""Side-by-side measurements. Run them with `python -m benchmarks.<name>`."""
