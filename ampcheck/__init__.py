"""Checks whether a PyTorch model trains correctly in mixed precision."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ampcheck.api.call import check
    from ampcheck.api.function import assert_matches_fp32
    from ampcheck.api.two_functions import assert_equivalent
    from ampcheck.cases.case import Case
    from ampcheck.errors import InputError
    from ampcheck.recorder.recorder import IncidentError, record
    from ampcheck.report.summary import Report
    from ampcheck.run.keep import keep_fp32
    from ampcheck.virtual.gpu import virtual_gpu

__all__ = [
    "Case",
    "IncidentError",
    "InputError",
    "Report",
    "assert_equivalent",
    "assert_matches_fp32",
    "check",
    "keep_fp32",
    "record",
    "virtual_gpu",
]
__version__ = "0.4.0"

# pytest imports this package in every session, so the public names are imported on first use. That
# keeps torch from being imported when ampcheck is not used.
_HOMES = {
    "Case": "cases.case",
    "IncidentError": "recorder.recorder",
    "InputError": "errors",
    "Report": "report.summary",
    "assert_equivalent": "api.two_functions",
    "assert_matches_fp32": "api.function",
    "check": "api.call",
    "keep_fp32": "run.keep",
    "record": "recorder.recorder",
    "virtual_gpu": "virtual.gpu",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ampcheck' has no attribute {name!r}")
    return getattr(import_module(f"ampcheck.{_HOMES[name]}"), name)
