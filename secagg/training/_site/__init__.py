"""A site's side of a training round, from the request to the reply."""
