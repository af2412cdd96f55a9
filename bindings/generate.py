"""Write the C source of the cffi module. The header is the only copy of the declarations."""

import re
import sys
from pathlib import Path

from cffi import FFI


def declarations(header: str) -> str:
    """Return what lies between the header's two markers, in the plain C that cffi parses."""
    body = header.split("/* BEGIN DECLARATIONS */")[1].split("/* END DECLARATIONS */")[0]
    return re.sub(r"\bSECAGG_API\b", "", body)


if __name__ == "__main__":
    header_path, output_path = sys.argv[1:]
    builder = FFI()
    builder.cdef(declarations(Path(header_path).read_text(encoding="utf-8")))
    builder.set_source("secagg._libsecagg", '#include "secagg.h"')
    builder.emit_c_code(output_path)
