"""Training a plan on one site's rows."""
