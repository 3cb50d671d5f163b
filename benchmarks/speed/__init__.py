"""Speed and memory benchmarks of each feature through each interface. See `__main__`."""
