"""The plan that a user writes: its hooks, its approval and its data."""
