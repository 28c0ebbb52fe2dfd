"""A trial goes on to a script's validation and checkpoint, and resumes it."""

import pytest
from checking import assert_quiet
from scripting import LOOP

from ampcheck.drivers.sandbox.kernel import can_confine

EPOCHS = """
loader = torch.utils.data.DataLoader(torch.utils.data.ConcatDataset([dataset] * 500), 32)
for epoch in range(100):
    for batch in loader:
        step(batch)
    for inputs, _ in loader:
        with torch.no_grad(), torch.autocast("cuda"):
            scores = model(inputs.cuda())
        VALIDATION
"""
RESUMING = """
first = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])  # fault
    optimizer.load_state_dict(saved["optimizer"])
    scaler.load_state_dict(saved["scaler"])
    first = saved["epoch"] + 1
for epoch in range(first, 100):
    for batch in loader:
        step(batch)
    parts = dict(model=model, optimizer=optimizer, scaler=scaler)
    saved = {name: part.state_dict() for name, part in parts.items()}
    torch.save(saved | {"epoch": epoch}, "last.pt")
"""
HALF_MOMENTS = """for moments in optimizer.state.values():
        moments["exp_avg_sq"] = (moments["exp_avg_sq"] / 1000).half().float() * 1000
    """


def notes(verdict):
    return [each for each in verdict.findings if each.code == "not-checked"]


def test_a_fault_in_the_validation_is_found_unless_that_is_switched_off(project):
    project.write(EPOCHS.replace("VALIDATION", "print((scores * 1e6).sum().item())  # fault"))
    cause = project.verdict().findings[0]
    assert (cause.code, cause.line) == ("forward-overflow", project.marked_line())
    verdict = project.verdict(whole_script=False)
    assert (verdict.outcome, verdict.metrics["steps"]) == ("passed", 6)
    assert f"train.py:{project.marked_line()}" in notes(verdict)[0].message


def test_the_run_ends_with_the_next_epochs_first_update_and_leaves_nothing_unchecked(project):
    project.write(EPOCHS.replace("VALIDATION", "print(scores.mean().item())") + "train")
    verdicts = project.examine(["runs", "parity"], require_coverage=True)
    assert_quiet(verdicts)
    assert verdicts["runs"].metrics["steps"] == 7


def test_an_exception_is_a_fault_only_if_fp32_gets_past_it(project):
    project.write(EPOCHS.replace("VALIDATION", "scores.cpu().numpy()  # fault"))
    cause = project.verdict(mode="bf16").findings[0]
    assert (cause.code, cause.line) == ("missing-kernel", project.marked_line())
    whole_set = "pass\n    scores.view(len(loader.dataset), 4)  # fault"
    project.write(EPOCHS.replace("VALIDATION", whole_set))
    verdicts = project.examine(["runs", "parity"])
    assert_quiet(verdicts)
    note = notes(verdicts["runs"])[0]
    assert note.line == project.marked_line() and "in FP32 too" in note.message


@pytest.mark.slow
def test_a_script_that_hangs_after_the_compared_steps_keeps_its_verdict(project):
    project.write(EPOCHS.replace("VALIDATION", "import time; time.sleep(600)  # fault"))
    verdict = project.verdict(timeout=3)
    assert (verdict.outcome, notes(verdict)[0].line) == ("passed", project.marked_line())


def test_weights_that_are_cast_for_export_are_not_compared(project):
    project.write("""
        optimizer.param_groups[0]["lr"] = 1e-6
        train(1)
        torch.save(model.bfloat16().state_dict(), "export.pt")
    """)
    assert_quiet(project.examine(["parity"], mode="bf16"))


def test_a_script_with_a_subprocess_of_its_own_goes_on_too(project):
    if not can_confine():
        pytest.skip("Only Linux 5.19 can confine a subprocess.")
    helper = "import subprocess; helper = subprocess.Popen(['sleep', '600'])"
    project.write(helper + EPOCHS.replace("VALIDATION", "print(scores.sum().item())"))
    assert project.verdict().metrics["steps"] == 7


def test_a_script_that_restores_everything_passes(project):
    project.write(RESUMING + "train")
    assert_quiet(project.examine(["runs", "parity", "scaler"], require_coverage=True))


@pytest.mark.parametrize(
    "old, new, check, code",
    [
        ('scaler.load_state_dict(saved["scaler"])', "pass", "scaler", "scaler-not-saved"),
        ('optimizer.load_state_dict(saved["optimizer"])', "pass", "parity", "resume-differs"),
        ("first = saved", HALF_MOMENTS + "first = saved", "parity", "resume-differs"),
        ("first = saved", "model.half(); scaler._enabled = False; first = saved", "runs", None),
    ],
    ids=["scaler", "optimizer", "moments in float16", "dtype"],
)
def test_what_does_not_carry_over_is_found(project, old, new, check, code):
    project.write(RESUMING.replace(old, new))
    verdict = project.verdict(check)
    assert verdict.outcome == "failed" and "resumes from its checkpoint" in verdict.reason
    if code:
        assert (verdict.findings[0].code, verdict.findings[0].line) == (code, project.marked_line())


def test_a_script_that_reads_only_its_own_log_again_is_not_resumed(project):
    project.write("""
        history = torch.load("history.pt") if os.path.exists("history.pt") else []
        for epoch in range(100):
            train(1)
            torch.save([*history, x], "history.pt")
    """)
    assert_quiet(project.examine(["runs", "parity"]))


@pytest.mark.slow
def test_ranks_validate_together_and_resume_from_rank_0s_checkpoint(project):
    ranks = "dist.init_process_group('nccl')\nmodel = nn.parallel.DistributedDataParallel(model)\n"
    start = "import torch.distributed as dist\n" + LOOP.replace(
        "optimizer = ", f"{ranks}optimizer = "
    )
    saving = """
    if dist.get_rank() == 0:
        torch.save(saved | {"epoch": epoch}, "last.pt")
    dist.barrier(dist.new_group())
    assert os.path.exists("last.pt")
    """
    text = RESUMING.rpartition("    torch.save")[0] + saving
    project.write(text.replace('optimizer.load_state_dict(saved["optimizer"])', ""), start)
    verdicts = project.examine(["runs", "parity"], world_size=2)
    assert verdicts["runs"].metrics["steps"] == 7
    assert verdicts["parity"].findings[0].code == "resume-differs"


ENDLESS = """
class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Endless(torch.utils.data.DataLoader):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)
"""


def test_the_epoch_of_an_endless_loader_is_cut_short_too(project):
    epochs = EPOCHS.replace("torch.utils.data.DataLoader", "Endless")
    project.write(ENDLESS + epochs.replace("VALIDATION", "(scores * 1e6).sum().item()  # fault"))
    assert project.verdict().findings[0].line == project.marked_line()
