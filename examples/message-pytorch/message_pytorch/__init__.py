"""A PyTorch BatchNorm model on Flower's Message API."""
