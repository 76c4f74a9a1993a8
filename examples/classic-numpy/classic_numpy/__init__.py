"""Softmax regression in NumPy on Flower's classic API."""
