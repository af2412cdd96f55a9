"""Limits, set above real use."""

MAX_NODES = 100_000
MAX_DENSE_NODES = 200  # with a threshold, each upload carries n^2 shares
MAX_TENSORS = 100_000
MAX_VALUES = 2**34
MAX_NESTING = 32
MAX_NAME_BYTES = 128  # of parties and tags
MAX_TENSOR_NAME_BYTES = 1024
MAX_INTEGER = 2**63 - 1  # of round numbers and total weights
MAX_DENOMINATOR = 10**6
