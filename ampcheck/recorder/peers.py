"""How the ranks of a job help each other at an incident: through the folder, with no collective.

Only the rank whose batch is at fault knows of a bad loss. It says so in a small file, beside its
incident. The others see only their gradients go bad, and look for that file. If the model is
sharded, each then adds its own part of the weights.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from ampcheck.recorder import folder

PATIENCE_SECONDS = 5.0
"""How long a rank waits for another's file, at an incident that both know of."""
_POLL_SECONDS = 0.02
_NOTICE = "ranks.json"


def rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", rank_and_size()[1]))


class Notice(NamedTuple):
    """What one rank tells the others of its incident."""

    path: Path
    """The incident's folder."""
    has_bad_loss: bool
    sharded: dict[str, str]
    """For each model of which it needs the other ranks' parts, the name of the module to save."""


def announce(notice: Notice) -> None:
    fields = {"has_bad_loss": notice.has_bad_loss, "sharded": notice.sharded}
    folder.write_json(notice.path / _NOTICE, fields)


def notices(own: Path, step: int, seconds: float = 0.0) -> list[Notice]:
    """Returns the other ranks' notices for this step, waiting up to `seconds` for a first one.

    `own` is this rank's folder. Notices that are older than it are those of earlier jobs.
    """
    deadline, began = time.monotonic() + seconds, (own / "job.json").stat().st_mtime
    while True:
        found = []
        for file in own.parent.glob(f"*/incident-*-step-{step}/{_NOTICE}"):
            with suppress(OSError, ValueError, KeyError):  # Its rank may be removing it.
                if file.parents[1] != own and file.stat().st_mtime >= began - PATIENCE_SECONDS:
                    fields = json.loads(file.read_text(encoding="utf-8"))
                    found.append(Notice(file.parent, fields["has_bad_loss"], fields["sharded"]))
        if found or time.monotonic() >= deadline:
            return found
        time.sleep(_POLL_SECONDS)


def wait_for_shards(incident: Path) -> None:
    """A launcher kills all ranks once one has raised, so that one first lets the others save."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    others = rank_and_size()[1] - 1
    while len(folder.shard_files(incident)) < others and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
