"""What the virtual GPU and the numeric checks cost, as ratios within one run. Needs transformers.

    python benchmarks/numerics.py [step] [checks] [diagnosis]

Times are processor time on one thread. Other work still moves them, so keep the machine idle. Each
figure comes from a process of its own, and imports are not timed. Exits 1 past a target.
"""

import json
import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import process_time

import torch
import transformers as hf
from models import CASES

import ampcheck
from ampcheck.api.examination import Examination
from ampcheck.cases.settings import make_settings
from ampcheck.cases.source import ModuleSource
from ampcheck.hardware.modes import MODES
from ampcheck.hardware.selection import select_profiles
from ampcheck.hardware.target import Target
from ampcheck.hooks.patching import Patches
from ampcheck.run.watch.ops import OpRecorder

BY_NAME = {case.name: case for case in CASES}
STEP_ROUNDS = 9
Ratios = dict[str, tuple[float, float | None]]
"""Each with its target."""


def seconds(work: Callable[[], object]) -> float:
    start = process_time()
    work()
    return process_time() - start


def stepper(name: str, device: str, dtype: torch.dtype | None) -> Callable[[int], None]:
    case = BY_NAME[name]
    model, data = case.make_model().to(device), iter(case.make_data())
    optimizer = case.make_optimizer(model)
    scaler = torch.amp.GradScaler(device, init_scale=16.0, enabled=dtype is not None)

    def step(count: int = 1) -> None:
        for _ in range(count):
            batch = {key: tensor.to(device) for key, tensor in next(data).items()}
            optimizer.zero_grad()
            with torch.autocast(device, dtype, enabled=dtype is not None):
                loss = model(**batch).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    return step


def one_step(name: str) -> dict[str, float]:
    """FP32 and simulated steps take turns, so that both meet the same load on the machine."""
    plain, rounds = stepper(name, "cpu", None), []
    with ampcheck.virtual_gpu("a100"):
        simulated = stepper(name, "cuda", torch.float16)
    for _ in range(1 + STEP_ROUNDS):
        fp32 = seconds(plain)
        with ampcheck.virtual_gpu("a100"):
            rounds.append((fp32, seconds(simulated)))
    del rounds[0]  # The first makes the optimizer's state.
    # CPU autocast is too slow to repeat, and a warm-up would not show in its figure.
    on_the_cpu = seconds(stepper(name, "cpu", torch.float16))
    return {
        "simulated": median(mixed / fp32 for fp32, mixed in rounds),
        "cpu": on_the_cpu / median(fp32 for fp32, _ in rounds),
    }


def plain_run(name: str) -> dict[str, float]:
    steps = make_settings(**BY_NAME[name].AMPCHECK).steps
    return {"seconds": seconds(lambda: stepper(name, "cpu", None)(steps))}


NUMERIC = ("runs", "parity", "gradients", "scaler")


def examination(name: str) -> Examination:
    source = ModuleSource(path=Path(__file__).with_name("models.py").absolute(), case_name=name)
    return Examination(source, make_settings(**BY_NAME[name].AMPCHECK), lambda text: None)


def check(case: Examination, checks: tuple[str, ...], profiles: list[str] | None) -> None:
    for profile, _ in select_profiles(profiles, False):
        for mode in "fp16", "bf16":
            for name in checks:
                verdict = case.verdict(name, Target(profile=profile, mode=MODES[mode]))
                assert verdict.outcome in ("passed", "skipped"), verdict


def checks(name: str) -> dict[str, float]:
    """Each figure includes the runs of those before it, all of which it needs as well."""
    case, watching = examination(name), []

    def timed(original: Callable[..., None], *args: object) -> None:
        watching.append(seconds(lambda: original(*args)))

    with Patches() as patches:
        patches.wrap(OpRecorder, "_note_range", timed)
        scaler = seconds(lambda: check(case, ("scaler",), ["t4"]))
        default = scaler + seconds(lambda: check(case, NUMERIC, None))
    everywhere = default + seconds(lambda: check(case, NUMERIC, ["all"]))
    return {"scaler": scaler, "default": default, "all": everywhere, "diagnosis": sum(watching)}


def failure(name: str) -> dict[str, float]:
    ((t4, _),), start = select_profiles(["t4"], False), process_time()
    verdict = examination(name).verdict("runs", Target(profile=t4, mode=MODES["fp16"]))
    assert "the check then passes" in verdict.findings[0].fix
    return {"seconds": process_time() - start}


def in_a_process(*call: str) -> dict[str, float]:
    done = subprocess.run(
        [sys.executable, __file__, "--", *call], stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def step_ratios() -> Ratios:
    ratios: Ratios = {}
    for name in "bert_step", "resnet_step":
        step = in_a_process("one_step", name)
        ratios[f"{name}: simulated fp16 / FP32"] = step["simulated"], 1.3
        ratios[f"{name}: CPU fp16 autocast / FP32"] = step["cpu"], None
    return ratios


def check_ratios() -> Ratios:
    plain, checked = in_a_process("plain_run", "bert"), in_a_process("checks", "bert")
    return {
        "default numeric checks / plain run": (checked["default"] / plain["seconds"], 8),
        "their peak memory / the plain run's": (checked["peak"] / plain["peak"], 2.5),
        "all profiles / default profiles": (checked["all"] / checked["default"], 1.2),
        "scaler alone / plain run": (checked["scaler"] / plain["seconds"], 3),
        "diagnosis / passing checks": (checked["diagnosis"] / checked["default"], 0.1),
    }


def diagnosis_ratios() -> Ratios:
    plain, failing = in_a_process("plain_run", "flan_t5"), in_a_process("failure", "flan_t5")
    return {"FLAN-T5 diagnosed and fixed / plain run": (failing["seconds"] / plain["seconds"], 10)}


def main(arguments: list[str]) -> bool:
    if arguments[:1] == ["--"]:
        torch.set_num_threads(1)
        hf.BertModel, hf.ResNetModel, hf.T5Model, hf.AutoTokenizer  # noqa: B018  (lazy imports)
        figures = globals()[arguments[1]](*arguments[2:])
        print(json.dumps(figures | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}))
        return False
    parts = {"step": step_ratios, "checks": check_ratios, "diagnosis": diagnosis_ratios}
    missed = False
    for part in arguments or parts:
        for name, (ratio, target) in parts[part]().items():
            print(f"{name:45} {ratio:7.3f}", f"(at most {target})" if target else "", flush=True)
            missed |= target is not None and ratio > target
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
