"""Fedward: federated learning that withstands backdoors and adversarial examples."""
