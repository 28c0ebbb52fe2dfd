"""Installs the stub's kernels in every Python process that starts with this folder on its path."""

import sys
from pathlib import Path
from types import ModuleType

# Under a name that is no path, so that ampcheck does not take a kernel's frame for the user's line.
_source = (Path(__file__).parents[1] / "kernels.py").read_text()
sys.modules["stub_kernels"] = _kernels = ModuleType("stub_kernels")
exec(compile(_source, "<tests/stub_driver/kernels.py>", "exec"), vars(_kernels))
