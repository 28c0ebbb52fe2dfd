"""`ampcheck replay`: what it calls reproduced, fixed and unknown, and the folders that it reads."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

from ampcheck.cli import main
from ampcheck.recorder import capture
from ampcheck.recorder.draws import GivenDraws, SavedDraws
from ampcheck.recorder.folder import SCHEMA

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def released(project):
    """A project with a folder that release 0.3.0 wrote. Every later release must replay it."""
    shutil.copytree(RELEASED, project.path, dirs_exist_ok=True)
    return project


def test_the_folder_of_an_earlier_release_fails_until_the_code_is_mended(released):
    told = released.replay("--profile", "t4", status=1)
    assert "It happens again on a virtual t4 (simulated)" in told
    assert f"train.py:{released.line('scores')} in module `2`" in told
    assert 'ampcheck.keep_fp32(model, "2") (tried' in told
    released.edit("optimizer = ", 'ampcheck.keep_fp32(model, "2")\noptimizer = ')
    assert "It is fixed" in released.replay(status=0)
    assert not (released.path / "trained.txt").exists()
    assert not (released.path / "started.txt").exists()


def test_a_folder_holds_only_json_with_a_schema_and_plain_tensors(project):
    project.write("train(loud=[3])").run()
    files = [each for each in project.box.rglob("*") if each.is_file()]
    assert sorted(each.suffix for each in files) == [".json"] * 4 + [".jsonl"] * 2 + [".pt"] * 2
    for file in files:
        if file.suffix == ".pt":
            assert torch.load(file, weights_only=True)
        else:
            lines = file.read_text().splitlines()
            assert {json.loads(line, parse_constant=int)["schema"] for line in lines} == {SCHEMA}
            assert str(project.path) not in file.read_text()


@pytest.mark.slow
def test_a_change_to_bfloat16_in_the_training_loop_is_seen(released):
    released.edit('"cpu", torch.float16', '"cpu", torch.bfloat16')
    released.replay(status=0)


@pytest.mark.slow
def test_what_does_not_happen_again_on_unchanged_code_is_never_called_fixed(project, monkeypatch):
    project.write("""
        model[2].register_forward_pre_hook(lambda _, x: x[0] * float(os.environ["GAIN"]))
        train(steps=2)
    """)
    monkeypatch.setenv("GAIN", "1000")
    project.run()
    monkeypatch.setenv("GAIN", "1")
    project.edit("MENDED = False", "MENDED = False  # A comment mends nothing.")
    assert "the project's code has not changed" in project.replay(status=2)
    project.edit("steps=2", "steps=3")
    assert "the code of its model has not changed" in project.replay(status=2)


@pytest.mark.slow
def test_rewording_a_print_in_the_faulty_module_is_no_fix(project, monkeypatch):
    project.write("""
        class Gain(nn.Module):
            def forward(self, x):
                print("gain")
                return x * float(os.environ["GAIN"])

        model.insert(1, Gain())
        train(steps=2)
    """)
    monkeypatch.setenv("GAIN", "1000")
    project.run()
    monkeypatch.setenv("GAIN", "1")
    project.edit('print("gain")', 'print("the gain")')
    assert "the code of its model has not changed" in project.replay(status=2)


@pytest.mark.slow
def test_an_attribute_that_training_changed_is_replayed(project):
    project.write("""
        class Gain(nn.Module):
            factor = 1.0

            def forward(self, x):
                return x * self.factor  # gain

        model.insert(1, Gain())

        def compute_loss(x, step):
            model[1].factor = 10.0**step
            return F.mse_loss(model(x).float(), x[..., :8])

        train(steps=4)
    """).run()
    assert project.only_incident().step > 0
    project.replay(status=1)


def test_of_a_large_model_only_the_faulty_module_is_saved_and_built(project, monkeypatch):
    monkeypatch.setattr(capture, "MOST_BYTES", 10_000)
    project.write("""
        WIDTH = 1000
        model = nn.Sequential(*network()[:3], nn.Linear(16, WIDTH), nn.Linear(WIDTH, 8)).to("cpu")
        train(loud=[1], steps=2)
    """).run()
    saved = torch.load(project.file("replay.pt"), weights_only=True)
    assert sorted(saved["weights"]["Sequential"]) == ["2.project.bias", "2.project.weight"]
    project.edit("train(loud", "assert model[3].weight.is_meta\ntrain(loud")
    assert "in module `2` alone" in project.replay(status=1)


def test_a_cpus_dropout_mask_serves_the_op_that_a_gpu_uses():
    values = torch.rand(50) + 1
    with SavedDraws() as saved:
        dropped = torch.nn.functional.dropout(values, 0.5)
    with GivenDraws(saved.draws):
        again, mask = torch.native_dropout(values, 0.5, True)
        fresh, _ = torch.native_dropout(values, 0.5, True)
    assert again.equal(dropped) and mask.equal(dropped != 0) and not fresh.equal(dropped)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "damage", "told"),
    [
        ("recorder.json", Path.unlink, "is not a folder that the recorder wrote"),
        ("recorder.json", lambda path: edit_json(path, schema=99), "Upgrade ampcheck"),
        ("job.json", Path.unlink, "damaged"),
        ("job.json", lambda path: edit_json(path, command="train.py"), "its command is"),
        ("timeline.jsonl", lambda path: path.write_text("[\n"), "damaged"),
        ("incident.json", lambda path: path.write_text("[]"), "damaged"),
        ("incident.json", Path.unlink, "damaged"),
        ("incident.json", lambda path: edit_json(path, step="one"), "its step is 'one'"),
        ("incident.json", lambda path: edit_json(path, files={"../job.json": ""}), "damaged"),
        ("replay.pt", Path.unlink, "damaged"),
        ("replay.pt", lambda path: path.write_bytes(path.read_bytes()[:-9]), "checksum"),
    ],
)
def test_a_damaged_folder_gets_a_clear_error(released, name, damage, told):
    damage(released.file(name))
    error = released.replay(status=2)
    assert told in error and name in error and error.count("\n") == 1


@pytest.mark.parametrize("command", [["../outside.py"], ["link.py"], ["-m", "json.tool"], []])
def test_only_a_script_of_the_project_is_started(released, command):
    outside = released.path.parent / "outside.py"
    outside.write_text("raise SystemExit(5)")
    (released.path / "link.py").symlink_to(outside)
    edit_json(released.file("job.json"), command=command)
    assert "--script" in released.replay(status=2)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        (["--profile", "t5"], "Unknown profile"),
        (["--html", "train.py"], "would replace the Python file"),
        (["--timeout", "0"], "must be above 0"),
        (["--script", "trian.py"], "Did you mean"),
        (["--script", "SIZE=1 train.py"], "set any variables before"),
    ],
)
def test_a_bad_option_is_refused(released, options, told):
    assert told in released.replay(*options, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("nn.Linear(16, 48)", "nn.Linear(16, 96)", "no place for the saved 2.project.weight"),
        ("optimizer = ", "1 / 0\noptimizer = ", "raised ZeroDivisionError"),
        ("range(STEPS)", "range(0)", "ends before it reaches"),
    ],
)
def test_a_script_that_cannot_run_the_incident_is_not_called_fixed(released, old, new, told):
    released.edit(old, new)
    assert told in released.replay(status=2)


@pytest.mark.slow
def test_a_scale_that_was_collapsed_from_the_start_is_replayed(project):
    project.write("scaler = torch.amp.GradScaler('cpu', 2.0**-20)\ntrain()").run()
    assert "scale-collapse at step 0. It happens again" in project.replay(status=1)
    project.edit("2.0**-20", "2.0**10")
    project.replay(status=0)


def test_replay_writes_nothing_into_the_recording(project):
    def contents():
        return {each: each.read_bytes() for each in project.box.rglob("*") if each.is_file()}

    project.write("train(loud=[3])").run()
    before = contents()
    project.replay(status=1)
    assert contents() == before


def test_a_recording_gives_a_fix_with_which_it_replays_and_the_job_ends(project, capsys):
    project.write("""
        model[2] = nn.Sequential(model[2], nn.LayerNorm(16))
        if os.path.exists("amp_fix.py"):
            import amp_fix
            amp_fix.apply(model)
        train(loud=[3])
    """).run()
    assert main(["fix", "box"]) == 0
    assert "Wrote amp_fix.py" in capsys.readouterr().out
    assert "It is fixed" in project.replay(status=0)
    shutil.rmtree(project.box)
    assert "error" not in project.python("train.py").stderr


@pytest.mark.slow
def test_a_fault_that_fp32_has_too_gets_no_fix(project, capsys):
    project.write("""
        def compute_loss(x, step):
            return model(x / (step != 2)).float().square().mean()

        train(steps=4)
    """).run()
    assert main(["fix", "box"]) == 1
    assert "nothing was written" in capsys.readouterr().out
    assert not (project.path / "amp_fix.py").exists()


def test_the_fix_of_another_model_of_the_same_script_is_not_replaced(project, capsys):
    project.write("""
        model[2] = nn.Sequential(model[2], nn.LayerNorm(16))
        if os.path.exists("deeper.txt"):
            model.insert(0, nn.Linear(16, 16))
        train(loud=[3])
    """).run()
    assert main(["fix", "box"]) == 0
    first = (project.path / "amp_fix.py").read_text()
    shutil.rmtree(project.box)
    (project.path / "deeper.txt").touch()
    project.run()
    assert main(["fix", "box"]) == 2
    assert "holds a fix for another model of train.py" in capsys.readouterr().err
    assert (project.path / "amp_fix.py").read_text() == first


def test_a_fix_names_its_model_and_refuses_another_of_the_same_class(project, capsys):
    names = project.write("""
        encoder = nn.Sequential(nn.Linear(16, 16), nn.Sequential(Attention(), nn.LayerNorm(16)))
        head = nn.Sequential(nn.Linear(16, 8), nn.Sequential(nn.ReLU()))
        model = nn.ModuleList([encoder, head])

        def compute_loss(x, step):
            return F.mse_loss(head(encoder(x)).float(), x[..., :8])

        train(loud=[3])
    """).run()
    assert main(["fix", "box"]) == 0
    told = capsys.readouterr().out
    assert "the Sequential `encoder`" in told and "amp_fix.apply(encoder)" in told
    apply = runpy.run_path("amp_fix.py")["apply"]
    apply(apply(names["encoder"]))
    with pytest.raises(ValueError, match="Attention, and this model's is a ReLU"):
        apply(names["head"])


@pytest.mark.parametrize("method", ["predict", pytest.param("forward", marks=pytest.mark.slow)])
def test_a_model_that_is_called_through_a_method_gets_a_fix(project, capsys, method):
    project.write(f"""
        class Gram(nn.Module):
            def forward(self, x):
                return F.layer_norm((x @ x.mT).softmax(-1) @ x, [16])

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.gram, self.last = nn.Linear(16, 16), Gram(), nn.Linear(16, 8)

            def {method}(net, x):
                return net.last(net.gram(net.first(x)))

        model = Net()
        if os.path.exists("amp_fix.py"):
            import amp_fix
            amp_fix.apply(model)

        def compute_loss(x, step):
            return F.mse_loss(model.{method}(x).float(), x[..., :8])

        train(loud=[3])
    """).run_both_ways()
    assert project.only_incident().finding.module == "gram"
    assert main(["fix", "box"]) == 0
    assert "gram (Gram)" in capsys.readouterr().out
    assert "It is fixed" in project.replay(status=0)
