"""Each operator in plain PyTorch, written independently of the library's own references."""
