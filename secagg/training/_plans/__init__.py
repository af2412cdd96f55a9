"""The plan that a user writes: its hooks, its approval, its data and its seeds."""
