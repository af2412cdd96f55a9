"""The ways from a vector of words to a protected payload, and from their sum back."""
