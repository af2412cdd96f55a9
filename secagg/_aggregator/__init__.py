"""The aggregator's side of a round."""
