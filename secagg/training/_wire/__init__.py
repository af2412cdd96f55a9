"""What a training node and its collector send each other, and how tensors lie in an upload."""
