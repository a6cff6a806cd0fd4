"""Benchmarks, and the simulated fleet that they and the tests run on."""
