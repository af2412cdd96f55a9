"""Tables as people and spreadsheets save them. What is ambiguous is an error, never a guess."""

from .names import column_key
from .reader import read_table
from .table import Table

__all__ = ["Table", "column_key", "read_table"]
