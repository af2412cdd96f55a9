"""Adapters for federated learning runtimes. Each imports its runtime; this package does not."""
