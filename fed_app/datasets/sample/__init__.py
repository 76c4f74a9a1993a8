"""The embedded Fashion-MNIST sample, and the script that draws it."""
