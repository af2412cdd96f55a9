"""What differs between operating systems. Both modules offer the same calls, and raise OSError."""

import sys

if sys.platform == "win32":
    from . import windows as system
else:
    from . import posix as system

__all__ = ["system"]
