"""Joye-Libert."""
