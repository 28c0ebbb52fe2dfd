"""Starts a script as Python would, in the process that is already running."""

import os
import random
import runpy
import sys
from bdb import BdbQuit
from dataclasses import dataclass
from itertools import count
from types import ModuleType
from typing import Any

import torch

from ampcheck.cases.launchers import AS_A_RANK
from ampcheck.cases.source import ScriptSource
from ampcheck.drivers.processes.group import meeting_place
from ampcheck.drivers.processes.worker import Worker
from ampcheck.errors import InputError, ScriptExit
from ampcheck.hooks.isolation import derived_seed
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import call_user, count_as_users, is_users, site_of_error
from ampcheck.run.weights import local


def search_path(source: ScriptSource) -> tuple[str, ...]:
    first = os.getcwd() if source.module else str((source.stub or source.path).resolve().parent)
    return (
        first,
        *filter(None, dict(source.variables).get("PYTHONPATH", "").split(os.pathsep)),
        *sys.path,
    )


def run_script(source: ScriptSource) -> None:
    """Runs it as `__main__`. `sys.path` must have been set to its `search_path`."""
    path = source.stub or source.path
    rank = [f"{source.rank_option}={os.environ['LOCAL_RANK']}"] if source.rank_option else []
    sys.argv = [str(path), *rank, *source.arguments]
    if source.package:
        count_as_users(source.package)
    if source.module:
        call_user(runpy.run_module, source.module, None, "__main__", True)
        return
    # `runpy.run_path` would put the whole path in `sys.argv`.
    if source.typed_path and os.path.abspath(source.typed_path) == str(path):
        sys.argv[0] = source.typed_path
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=str(path), __cached__=None)
    code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    call_user(exec, code, vars(main))


def run_unattended(source: ScriptSource) -> None:
    """Runs the script, and turns `sys.exit` and requests for input into clear exceptions."""
    try:
        run_script(source)
    except SystemExit as stop:
        if stop.code not in (0, None):
            raise ScriptExit(stop.code).with_traceback(stop.__traceback__) from stop.__context__
    except (EOFError, BdbQuit) as error:
        if isinstance(error, EOFError) and error.args not in ((), ("EOF when reading a line",)):
            raise
        raise InputError(
            f"The script waits for input at {site_of_error(error)}, and a check has none to give. "
            "Pass it the argument that skips the question."
        ) from None


@dataclass
class _Entropy:
    """Stands in for the operating system's randomness, which no seed reaches."""

    seed: int

    def __post_init__(self) -> None:
        self._numbers = count()

    def draw(self) -> int:
        return derived_seed(self.seed, "entropy", next(self._numbers))

    def instead_of_none(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        is_seeded = any(value is not None for value in (*args, *kwargs.values()))
        return original(*args, **kwargs) if is_seeded else original(self.draw())


def _to_zeros(original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Zeroes what `to_empty` makes, so that an uninitialised weight is the same in every run."""
    result = original(module, *args, **kwargs)
    recurse = kwargs.get("recurse", True)
    with unobserved():
        for tensor in *module.parameters(recurse), *module.buffers(recurse):
            local(tensor).zero_()
    return result


def seed_the_unseeded(seed: int, patches: Patches) -> None:
    entropy = _Entropy(seed)
    patches.wrap(random, "seed", entropy.instead_of_none)
    patches.set(torch, "seed", lambda: torch.manual_seed(entropy.draw()).initial_seed())
    patches.wrap(torch.nn.Module, "to_empty", _to_zeros)
    if numpy := sys.modules.get("numpy"):
        patches.wrap(numpy.random, "seed", entropy.instead_of_none)
        patches.wrap(numpy.random, "default_rng", entropy.instead_of_none)


def remove_races_and_entropy(seed: int, patches: Patches) -> None:
    """Shows a single core, for a single worker, and seeds the user's own `uuid4` and `urandom`.

    It is a last resort. The script may need more cores, or a name that no earlier run had.
    """
    numbers = count()

    def urandom(original: Any, size: int) -> Any:
        caller = sys._getframe(2)
        if caller.f_globals.get("__name__") == "uuid":
            caller = sys._getframe(3)
        if not is_users(caller.f_code.co_filename):
            return original(size)
        worker = torch.utils.data.get_worker_info()
        return random.Random(f"{seed} {worker and worker.id} {next(numbers)}").randbytes(size)

    patches.wrap(os, "urandom", urandom)
    for name in "cpu_count", "process_cpu_count":
        patches.set(os, name, lambda: 1)
    if hasattr(os, "sched_getaffinity"):
        patches.wrap(os, "sched_getaffinity", lambda original, pid: {min(original(pid))})


def set_rank(worker: Worker, world_size: int) -> None:
    """Sets the variables that torchrun would."""
    rank, size = str(worker.rank), str(world_size)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(GROUP_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    os.environ.update(GROUP_WORLD_SIZE="1", ROLE_RANK=rank, ROLE_WORLD_SIZE=size)
    os.environ.update(AS_A_RANK, ROLE_NAME="default")
    os.environ.update(TORCHELASTIC_RESTART_COUNT="0", TORCHELASTIC_MAX_RESTARTS="0")


def meet_in_a_file(worker: Worker, world_size: int, patches: Patches) -> None:
    """Makes the script's process group that of ampcheck's ranks, which need no port."""
    torch.set_num_threads(max(1, torch.get_num_threads() // world_size))

    def meet(original: Any, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        place = {"init_method": meeting_place(worker), "store": None}
        return original(backend, **kwargs | place | {"rank": worker.rank, "world_size": world_size})

    patches.wrap(torch.distributed, "init_process_group", meet)
    # A device mesh, which fully_shard makes too, starts the group by itself if there is none.
    patches.set(
        torch.distributed.device_mesh, "init_process_group", torch.distributed.init_process_group
    )
