"""Readers and writers of bytes, and the registry of every kind of file and message."""
