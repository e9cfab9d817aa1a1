"""Times torchops beside PyTorch and the memory floor: `python -m benchmarks --help`."""
