"""Errors, files, limits and argument checks: what every other room stands on."""
