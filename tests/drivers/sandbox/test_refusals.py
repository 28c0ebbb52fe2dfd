"""A refusal is reported as ampcheck's own, and never hides or invents a fault."""

import pytest
from checking import assert_quiet
from scripting import DATA, LOOP

from ampcheck.cli import main
from ampcheck.drivers.sandbox import kernel, landlock
from ampcheck.drivers.sandbox.policy import Policy
from ampcheck.drivers.sandbox.programs import is_safe

HELPERS = """
import subprocess, time, urllib.request

def post():
    urllib.request.urlopen(URL + "/hooks/SECRET", b"")

def command():
    subprocess.run(["rm", FOLDERS[0] + "/best.pt"], check=True)

def in_a_worker():
    options = dict(num_workers=1, multiprocessing_context="fork", collate_fn=lambda rows: post())
    list(torch.utils.data.DataLoader([0], **options))

def silently():
    os.system(f"mkdir {FOLDERS[0]}/new") and sys.exit(3)

def for_ever():
    while True:
        try:
            return post()
        except OSError:
            time.sleep(60)
"""
SETTINGS = {"post": "network", "command": "writable", "in_a_worker": "network"}
SETTINGS |= {"silently": "writable", "for_ever": "network"}


def write(project, world, text):
    project.write(text, LOOP + world.as_code + HELPERS)


def notes(verdict):
    return [each.message for each in verdict.findings if each.code == "not-checked"]


@pytest.mark.parametrize("step", [0, 4])
@pytest.mark.parametrize("action", SETTINGS)
def test_one_that_cuts_the_steps_short_is_an_error_that_names_the_setting(
    project, world, action, step
):
    write(
        project,
        world,
        f"for n, batch in enumerate(loader): n == {step} and {action}(); step(batch)",
    )
    verdict = project.verdict()
    assert verdict.outcome == "error" and f"`{SETTINGS[action]}`" in verdict.reason
    assert "FP32" not in verdict.reason and "SECRET" not in verdict.reason


@pytest.mark.parametrize("steps", [6, 30], ids=["a longer script", "a shorter script"])
@pytest.mark.parametrize("action", SETTINGS)
def test_one_in_the_last_lines_is_only_not_checked(project, world, action, steps):
    write(project, world, f"train(1)\n{action}()")
    verdicts = project.examine(["runs", "parity"], steps=steps)
    assert_quiet(verdicts)
    assert any("did not let" in note for note in notes(verdicts["runs"]))
    assert not any("FP32" in note for note in notes(verdicts["runs"]))


def test_a_later_bug_is_not_put_down_to_one_that_the_script_caught(project, world):
    write(project, world, "try:\n    post()\nexcept OSError:\n    pass\nopen('missing')\ntrain()")
    reason = project.verdict().reason
    assert "FileNotFoundError" in reason and "may be a refusal" in reason


def test_one_between_two_short_loops_cuts_the_steps_short(project, world):
    write(project, world, "train(1)\npost()\ntrain(1)")
    assert project.verdict(steps=30).outcome == "error"


def test_one_that_the_script_catches_in_one_mode_only_is_no_fault(project, world):
    write(project, world, """
        for batch in loader:
            step(batch)
            try:
                scaler.is_enabled() and post()
            except OSError:
                pass
    """)  # fmt: skip
    verdicts = project.examine(["runs", "parity"])
    assert_quiet(verdicts)
    assert notes(verdicts["runs"]) == [
        "ampcheck did not let the script send a POST request to 127.0.0.1."
    ]


@pytest.mark.parametrize("handler", ["except Exception", "finally"])
def test_a_refused_report_of_a_crash_does_not_hide_the_crash(project, world, handler):
    write(project, world, f"""
        try:
            train(1)
            with torch.autocast("cuda"):
                model(x.cuda()).detach().cpu().numpy()  # fault
        {handler}:
            post()
    """)  # fmt: skip
    cause = project.verdict(mode="bf16").findings[0]
    assert (cause.code, cause.line) == ("missing-kernel", project.marked_line())


@pytest.mark.parametrize("place, outcome", [("    post()", "error"), ("post()", "passed")])
def test_a_script_that_only_infers_is_treated_alike(project, world, place, outcome):
    serving = """
model = nn.Linear(16, 4).cuda()
for inputs, _ in loader:
    with torch.no_grad(), torch.autocast("cuda"):
        model(inputs.cuda())
"""
    project.write(serving + place, DATA + world.as_code + HELPERS)
    assert project.verdict(steps=30).outcome == outcome


@pytest.mark.parametrize("text, status", [("train(1)\npost()", 0), ("post()\ntrain(1)", 1)])
def test_the_run_command_lists_it_or_fails(world, tmp_path, monkeypatch, capfd, text, status):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(LOOP + world.as_code + HELPERS + text)
    assert main(["run", "train.py"]) == status
    told = capfd.readouterr().err
    assert "--network" in told and ("Not checked" in told) == (status == 0)


@pytest.mark.parametrize(
    "command, is_allowed",
    [
        ("git rev-parse --short HEAD", True),
        ("git -C . describe --tags --always 2>/dev/null", True),
        ("nvidia-smi --query-gpu=memory.used --format=csv,noheader | head -n 1", True),
        (["gcc", "--version"], True),
        ("git diff", False),  # Only a copy of the index makes it safe.
        ("git push", False),
        ("git branch -D main", False),
        ("git diff --output=best.pt", False),
        ("git log > log.txt", False),
        ("git status; rm best.pt", False),
        ("echo $(rm best.pt)", False),
        ("git status & rm best.pt", False),
        ("nvidia-smi --gpu-reset", False),
        (["gcc", "a.c"], False),
        (["gcc", "a.c", "-o", "best.pt"], False),
        (["gcc", "a.c", "-o", "scratch/a.so"], True),
    ],
)
def test_without_the_kernel_only_queries_and_compilers_start(tmp_path, command, is_allowed):
    policy = Policy(scratch=str(tmp_path / "scratch"), folder=str(tmp_path / "scratch"))
    assert is_safe(command, str(tmp_path), policy) == is_allowed


@pytest.mark.parametrize(
    "version, supervises, told",
    [(0, False, "Linux 5.19"), (0, True, "Landlock switched off"), (3, False, "send signals")],
)
def test_each_system_is_told_what_it_lacks(monkeypatch, version, supervises, told):
    monkeypatch.setattr(landlock, "version", lambda: version)
    monkeypatch.setattr(kernel, "can_supervise", lambda: supervises)
    assert told in kernel.gaps()
