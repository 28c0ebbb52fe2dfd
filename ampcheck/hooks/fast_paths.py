"""The switch for ampcheck's fast paths, which save time and must not change any result.

The fast paths are in `run/watch/plain_updates.py`, `drivers/processes/import_time_queries.py` and
`drivers/script/start_up.py`.
"""

import os

VARIABLE = "AMPCHECK_FAST_PATHS"


def are_on() -> bool:
    """Whether fast paths are enabled. A script's processes inherit the environment variable."""
    return os.environ.get(VARIABLE) != "0"
