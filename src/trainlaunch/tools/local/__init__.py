"""A cluster on one machine, for ``train local``, the tests and the benchmarks."""
