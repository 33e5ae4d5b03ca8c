"""Models, ports and engines that the tests and the benchmarks share. It imports neither."""
