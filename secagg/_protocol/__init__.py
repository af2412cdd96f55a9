"""What the nodes and the aggregator must agree on, byte for byte."""
