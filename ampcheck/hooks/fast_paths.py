"""The one switch for the shortcuts that save time and must not change any number.

They are `run/watch/plain_updates.py` and `drivers/processes/import_time_queries.py`.
"""

import os

VARIABLE = "AMPCHECK_FAST_PATHS"


def are_on() -> bool:
    """Read from the environment, so that a script's processes get the same answer."""
    return os.environ.get(VARIABLE) != "0"
