"""What the training layer and studies both do with PyTorch: mappings of tensors, and seeds."""
