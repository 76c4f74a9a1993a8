"""Compiled CPU kernels: `layers` for few channels, and `sequential` for stock wide layers.

PyTorch's kernels vectorize a convolution over its channels, so a layer of 1 to 16 channels leaves
most SIMD lanes unused. The kernels of `layers` vectorize over the batch, one sample per lane.
"""
