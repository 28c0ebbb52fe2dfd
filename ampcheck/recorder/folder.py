"""The recorder's folder on disk. It holds JSON and tensors, and no code or pickled objects.

    FOLDER/
        recorder.json
        20260101-120000-4711-rank0/     one for each process of each job
            job.json                    the script, the device and the versions
            watching.json               is removed if the recorder has to switch itself off
            open.json                   is removed when the recorder is closed
            timeline.jsonl              the loss scale, skips and ranges
            curves.jsonl                the loss, the gradient norm and the learning rate
            incident-0-step-120/
                incident.json           the finding, and how to replay it
                batch.pt                the batch and the generators' state
                replay.pt               the weights, inputs and calls that a replay needs
                draws.pt                the dropout masks that a GPU drew
                ranks.json              what the other ranks are asked to add
                shard-1.pt              rank 1's part of the weights

Each file gets its name only once it is complete, so a job may be killed at any moment.
"""

import hashlib
import json
import math
import os
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin

import torch

from ampcheck import __version__
from ampcheck.errors import InputError
from ampcheck.report.files import write_atomically
from ampcheck.verdict import Finding

SCHEMA = 2
MOST_BYTES = 2 * 2**30
"""No tensors are added to a folder that they would make larger than this."""
_MOST_TIMELINE_BYTES = 8 * 2**20
_MARKER, _WATCHING, _OPEN = "recorder.json", "watching.json", "open.json"


@dataclass(frozen=True, kw_only=True)
class Job:
    """What one recorded process was."""

    command: list[str]
    """The script, or "-m" and a module, and then its arguments. Empty for a notebook."""
    device: str
    """The type of the device that it trained on, such as "cuda"."""
    profile: str
    capability: list[int]
    rank: int
    world_size: int
    local_world_size: int
    torch: str
    ampcheck: str = __version__


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Which part of the job a replay runs again."""

    kind: Literal["passes", "scale", "module", "step"]
    """Taped passes, or the scaler's first step. The other two are those of schema 1."""
    model: str = ""
    module: str = ""
    """The module's name in that model."""
    model_bytes: int = 0
    is_partial: bool = False
    """Whether the module is only a part of what the job called."""
    is_sharded: bool = False
    has_weights: bool = True
    """False if the weights have to come from a checkpoint."""
    fingerprint: str | None = None
    """A digest of the code of the modules that the passes call."""
    follows_autocast: bool = True
    """In schema 1, whether the module ran under the same autocast as the whole model."""
    has_gradients: bool = True
    """In schema 1, whether the model was called with gradients."""


@dataclass(kw_only=True)
class Incident:
    """A fault in one step. Its files lie beside its `incident.json`."""

    step: int
    finding: Finding
    scope: Scope | None = None
    obstacle: str = "the job ended before the recorder had saved what a replay needs"
    """Why there is no scope, as a clause."""
    is_in_weights: bool = False
    """Whether the weights were not finite before the step, as they stay after an earlier fault."""
    sources: dict[str, str] = field(default_factory=dict)
    """A digest of each of the project's Python files that the job had imported."""
    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file of tensors."""

    @property
    def fault(self) -> tuple[Any, ...]:
        """What repeats of one fault have in common."""
        each = self.finding
        return each.code, each.file, each.line, each.library_file, each.library_line


class Writer:
    """Writes one process's part of the folder."""

    def __init__(self, folder: Path, job: Job) -> None:
        self._folder, self.job = folder, job
        self.path = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-rank{job.rank}"
        while not _is_made_by_us(self.path):  # Processes in containers may have the same id.
            self.path = self.path.with_name(f"{self.path.name}+")
        self._timeline_bytes = self._incidents = 0
        self._process = os.getpid()
        self._write_first_files()

    def _write_first_files(self) -> None:
        create(self._folder)  # A script may have cleared its output folder as it started.
        write_json(self.path / "job.json", asdict(self.job))
        write_json(self.path / _OPEN, {})
        write_json(self.path / _WATCHING, {})

    def _recover(self, step: int) -> None:
        """Begins again if the job has cleared the folder, and notes that earlier steps are lost."""
        if not (self.path / "job.json").exists():
            self._write_first_files()
            self.note({"step": step, "cleared": True}, is_essential=True)

    def close(self) -> None:
        if os.getpid() == self._process:  # A forked child runs its parent's exit handlers.
            (self.path / _OPEN).unlink(missing_ok=True)

    def stop_watching(self) -> None:
        """Leaves a sign that the recording is incomplete. A removal works on a full disk too."""
        (self.path / _WATCHING).unlink(missing_ok=True)

    def add_curves(self, lines: list[dict[str, Any]]) -> None:
        if not lines:
            return
        self._recover(lines[-1]["last_step"])
        with open(self.path / "curves.jsonl", "a", encoding="utf-8") as file:
            file.write("".join(f"{_as_json(line)}\n" for line in lines))

    def note(self, row: dict[str, Any], is_essential: bool = False) -> None:
        """Adds a line to the timeline. One that is not essential is dropped once that is long."""
        if is_essential or self._timeline_bytes < _MOST_TIMELINE_BYTES:
            self._recover(row["step"])
            with open(self.path / "timeline.jsonl", "a", encoding="utf-8") as file:
                self._timeline_bytes += file.write(_as_json(row) + "\n")

    def begin(self, incident: Incident) -> Path:
        """Saves the finding at once, and returns the folder for its tensors."""
        self._recover(incident.step)
        path = self.path / f"incident-{self._incidents}-step-{incident.step}"
        self._incidents += 1
        self.update(path, incident)
        return path

    def update(self, path: Path, incident: Incident) -> None:
        write_json(path / "incident.json", asdict(incident))

    def room(self) -> int:
        """How many more bytes of tensors the whole folder may take."""
        size = 0
        for file in self._folder.glob("*/*/*.pt"):
            with suppress(FileNotFoundError):  # Another rank has just removed it.
                size += file.stat().st_size
        return MOST_BYTES - size

    def add_tensors(self, path: Path, incident: Incident, name: str, data: Any) -> None:
        _save(path / name, data)
        incident.files[name] = _digest(path / name)
        self.update(path, incident)


def _is_made_by_us(path: Path) -> bool:
    try:
        path.mkdir(parents=True)
    except FileExistsError:
        return False
    return True


def _save(path: Path, data: Any) -> None:
    draft = path.with_name(f"{path.name}.partial")
    try:
        with open(draft, "wb") as file:  # Given a path, torch hides why a write failed.
            torch.save(data, file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def add_shard(incident: Path, rank: int, data: Any) -> None:
    """Adds this rank's part of the weights to another rank's incident."""
    with suppress(FileNotFoundError):  # That rank has found it to be a known fault, and removed it.
        _save(incident / f"shard-{rank}.pt", data)


def shard_files(incident: Path) -> list[Path]:
    return sorted(incident.glob("shard-*.pt"))


def create(folder: Path) -> None:
    write_json(folder / _MARKER, {"ampcheck": __version__})


def _as_json(data: dict[str, Any]) -> str:
    """JSON has no infinity and no NaN, so such a number becomes null."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps({"schema": SCHEMA, **plain(data)})


def write_json(path: Path, data: dict[str, Any]) -> None:
    write_atomically(path, _as_json(data) + "\n")


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# Reading


@dataclass(frozen=True, kw_only=True)
class Row:
    """One line of a timeline. A step gets one if it was sampled or if something happened in it."""

    step: int
    loss: float | None = None
    scale: float | None = None
    skipped: bool = False
    non_finite: bool = False
    """Whether a loss, or a gradient that was applied, was not finite."""
    cured: bool = False
    """In schema 1, whether a repeat showed that this step's loss is finite at a lower scale."""
    ranges: dict[str, float | None] = field(default_factory=dict)
    """The largest magnitudes of the float16 ops that came closest to the limit, by place."""
    warning: dict[str, Any] | None = None
    stopped: str | None = None
    """Why the recorder switched itself off."""
    blind: str | None = None
    """Why it cannot see the passes of this step and of later ones."""
    cleared: bool = False
    """Whether what had been recorded before this step was deleted."""


@dataclass(frozen=True, kw_only=True)
class CurveRow:
    """The lowest, the mean and the highest value of each curve, over some steps."""

    step: int
    last_step: int
    optimizer: int
    """Which of a step's updates these belong to, from 0."""
    loss: list[float] | None = None
    gradient_norm: list[float] | None = None
    learning_rate: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class Recording:
    """All that one process wrote."""

    path: Path
    job: Job
    rows: list[Row]
    curves: list[CurveRow]
    incidents: dict[Path, Incident]
    is_cut_short: bool
    """Whether the recorder switched itself off while the job went on."""
    is_open: bool
    """Whether the job is still running, or ended without closing the recorder."""


def read_folder(folder: Path) -> list[Recording]:
    """The recordings from the oldest to the newest."""
    if not (folder / _MARKER).is_file():
        raise InputError(f"{folder} is not a folder that the recorder wrote: it has no {_MARKER}.")
    with _reading(folder / _MARKER):
        _parse((folder / _MARKER).read_text(encoding="utf-8"))
    # A process that was killed before its first file was complete leaves a folder with none.
    paths = {each.parent for each in folder.glob("*/*") if each.name[0] != "."}
    return [read_recording(path) for path in sorted(paths) if "-rank" in path.name]


def read_job(path: Path) -> Job:
    with _reading(path / "job.json") as file:
        job: Job = _build(Job, _parse(file.read_text(encoding="utf-8")))
    return job


def read_recording(path: Path) -> Recording:
    job = read_job(path)
    rows, curves = (
        _read_lines(path / "timeline.jsonl", Row),
        _read_lines(path / "curves.jsonl", CurveRow),
    )
    # The job may not have lived to finish an incident. The timeline has told of its step by then.
    begun = {each.parent for each in path.glob("incident-*/*") if each.name[0] != "."}
    incidents = {each: read_incident(each) for each in sorted(begun)}
    has_sign = _parse((path / "job.json").read_text(encoding="utf-8"))["schema"] > 1
    is_cut_short = has_sign and not (path / _WATCHING).exists()
    return Recording(
        path=path,
        job=job,
        rows=rows,
        curves=curves,
        incidents=incidents,
        is_cut_short=is_cut_short,
        is_open=(path / _OPEN).exists(),
    )


def _read_lines(path: Path, kind: Any) -> list[Any]:
    with _reading(path) as file:
        # What follows the last newline is a line that the job did not live to finish.
        lines = file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []
        return [_build(kind, _parse(line)) for line in lines]


def read_incident(path: Path) -> Incident:
    with _reading(path / "incident.json") as file:
        data = _parse(file.read_text(encoding="utf-8"))
        data["finding"] = _build(Finding, data["finding"])
        data["scope"] = data["scope"] and _build(Scope, data["scope"])
        incident: Incident = _build(Incident, data)
        needed = {"replay.pt"} if incident.scope else set()
        if not needed <= incident.files.keys() <= {"batch.pt", "replay.pt", "draws.pt"}:
            raise ValueError(f"its files are {list(incident.files)}")
    return incident


def holds_fault(folder: Path, incident: Incident, other_than: Path) -> bool:
    """Whether another rank, or an earlier job with the same code, has saved this for replay."""
    for file in folder.glob("*/*/incident.json"):
        try:
            other = read_incident(file.parent)
        except InputError:
            continue  # An old file that is damaged must not stop this job's recorder.
        if file.parent == other_than or not other.scope or incident.finding.op is None:
            continue  # A finding with no op says too little to be recognised by.
        if (other.fault, other.sources) == (incident.fault, incident.sources):
            return True
    return False


def read_tensors(path: Path, incident: Incident, name: str) -> Any:
    with _reading(path / name) as file:
        if _digest(file) != incident.files[name]:
            raise ValueError("its checksum is not the one in incident.json")
        return torch.load(file, map_location="cpu", weights_only=True)


def read_shards(incident: Path) -> list[Any]:
    shards = []
    for path in shard_files(incident):
        with _reading(path) as file:
            shards.append(torch.load(file, map_location="cpu", weights_only=True))
    return shards


@contextmanager
def _reading(file: Path) -> Iterator[Path]:
    try:
        yield file
    except _NewerSchema as error:
        raise InputError(
            f"{file} has schema {error}, and this ampcheck reads up to {SCHEMA}. Upgrade ampcheck."
        ) from None
    except OSError as error:
        raise InputError(f"The folder is damaged: cannot read {file} ({error.strerror}).") from None
    except (ValueError, TypeError, KeyError, RuntimeError, pickle.UnpicklingError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
        raise InputError(f"The folder is damaged: cannot read {file} ({cause}).") from None


class _NewerSchema(Exception):
    pass


def _parse(text: str) -> dict[str, Any]:
    data: dict[str, Any] = json.loads(text)
    if data["schema"] > SCHEMA:
        raise _NewerSchema(data["schema"])
    return data


def _build(kind: Any, data: dict[str, Any]) -> Any:
    """A later release may add fields without a new schema, so unknown ones are passed over."""
    fields = {name: data[name] for name in kind.__dataclass_fields__ if name in data}
    for name, value in fields.items():
        if not _has_type(value, kind.__dataclass_fields__[name].type):
            raise TypeError(f"its {name} is {value!r}")
    return kind(**fields)


def _has_type(value: Any, annotation: Any) -> bool:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return any(_has_type(value, each) for each in parts)
    if origin is Literal:
        return value in parts
    if origin in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(_has_type(each, parts[-1]) for each in items)
    return annotation is Any or isinstance(value, annotation)
