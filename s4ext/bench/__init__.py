"""Throughput on this machine beside plain PyTorch, for `s4ext bench` and `benchmarks/`."""
