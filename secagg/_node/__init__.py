"""The node's side of a round, and its rules."""
