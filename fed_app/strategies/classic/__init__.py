"""The adapter for Flower's classic API, `flwr.server.strategy`."""
