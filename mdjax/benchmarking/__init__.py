"""`mdjax benchmark`, and the harness that the comparisons in `benchmarks/` share."""
