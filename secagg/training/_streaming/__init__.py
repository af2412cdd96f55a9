"""Streaming a site's own metrics to its own files."""
