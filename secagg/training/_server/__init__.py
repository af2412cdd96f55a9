"""The server's side of a training round."""
