"""Experiments of many runs: `compare.Comparison` and `sweep.Sweep`. Torch is imported only to carry one out."""
