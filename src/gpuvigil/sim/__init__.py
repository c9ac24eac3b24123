"""The simulated fleet behind the demo, the tests and the benchmarks."""
