"""Python does without these two if they are missing. Wine 8 has them, as stubs that abort."""

import _winapi
import sys

del _winapi.CopyFile2
sys.modules["_wmi"] = None
