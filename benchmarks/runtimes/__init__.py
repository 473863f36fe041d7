"""Benchmarks of frozen models against inference runtimes."""
