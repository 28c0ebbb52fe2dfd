"""Lets the ranks of a job agree to repeat a step together, without the risk of a hang.

They agree through the store that started the process group, and not through a collective. A rank
that never comes costs the others a short wait, once, and an ordinary step costs nothing.
"""

import os
import time
from itertools import count

import torch.distributed as dist

from ampcheck.hooks import private

PATIENCE_SECONDS = 30.0
_POLL_SECONDS = 0.01
_numbers = count()


def rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", rank_and_size()[1]))


class Meetings:
    """One rank's side of the meetings. After one has failed, this rank attends no other."""

    def __init__(self) -> None:
        self._has_failed = False

    def agree(self, topic: str, is_wanted: bool) -> bool:
        """Whether every rank has come with the same topic, and at least one wants to go ahead.

        All ranks get the same answer, since only the first decision is written to the store.
        """
        size = rank_and_size()[1]
        if self._has_failed or size == 1:
            return is_wanted and size == 1
        # The store outlives the processes that torchrun restarts, so no key may be used twice.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"ampcheck/{restarts}/{next(_numbers)}/{topic}"
        store = dist.PrefixStore(prefix, private.default_store())
        store.add("wanted", int(is_wanted))
        store.add("present", 1)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while store.add("present", 0) < size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        proposal = "complete" if store.add("present", 0) == size else "incomplete"
        self._has_failed = store.compare_set("decision", "", proposal) != b"complete"
        return not self._has_failed and store.add("wanted", 0) > 0
