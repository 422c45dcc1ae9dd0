"""What the benchmarks share: flags, timing, results, models and peers."""
