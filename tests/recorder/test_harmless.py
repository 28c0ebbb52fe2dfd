"""The recorder never harms the job, whatever the model does and whatever goes wrong."""

import errno
import random
import signal

import numpy
import pytest
import torch
from torch import nn

from ampcheck.hooks import private
from ampcheck.recorder import folder, incidents


def test_a_model_that_is_not_safe_to_repeat_is_left_to_replay(project):
    project.write("""
        import random
        import numpy

        queue = torch.zeros(4)

        class Stateful(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.calls, self.seen = nn.BatchNorm1d(8), 0, []
                self.weight = nn.Parameter(torch.ones(16))
                self.generator = torch.Generator().manual_seed(1)

            def forward(self, x):
                print("called")
                self.calls += 1
                self.seen.append(random.random() + numpy.random.rand())
                queue[self.calls % 4] += 1
                self.weight.data *= 0.99
                noise = torch.rand(16, generator=self.generator)
                return x + self.norm(x) * self.weight + noise

        random.seed(0), numpy.random.seed(0)
        model.insert(1, stateful := Stateful())
        total = torch.zeros(())

        def compute_loss(x, step):
            global total
            loss = F.mse_loss(model(x).float(), x[..., :8])
            total += loss.detach().nan_to_num()
            return loss

        train(loud=[5])
    """)

    def more(names):
        own = names["stateful"]
        draws = random.random(), numpy.random.rand(), own.generator.get_state()
        gradients = [each.grad for each in names["model"].parameters()]
        return names["queue"], names["total"], own.calls, own.seen, draws, gradients

    project.run_both_ways(more)
    assert "does not name the op in the job, because it calls print" in project.told
    assert f"train.py:{project.line('scores')} in module `3`" in project.replay(status=1)


def test_the_users_own_modes_and_a_frozen_encoder_are_left_as_they_are(project):
    project.write("""
        class Counting(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return func(*args, **(kwargs or {}))

        class Frozen(nn.TransformerEncoderLayer):
            def forward(self, x):
                with torch.no_grad(), torch.autocast("cpu", enabled=False):
                    return super().forward(x)

        model.insert(0, Frozen(16, 2, 32, batch_first=True).eval())

        def compute_loss(x, step):
            with contextlib.ExitStack() as stack:
                if step % 2:
                    stack.enter_context(Counting()), stack.enter_context(torch.device("cpu"))
                output = model(x)
            return F.mse_loss(output.float(), x[..., :8])

        train(steps=4)
    """).run_both_ways()
    assert project.told == "" and private.count_function_modes() == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_exporting_and_functorch_work_while_it_records(project):
    project.write("""
        with recording():
            x = batch()
            model.eval()  # torch 2.16 has no TorchScript.
            traced = torch.jit.trace(model, x) if hasattr(torch.jit, "trace") else model
            torch.export.export(model, (x,))
            print(torch.func.vmap(torch.func.grad(lambda one: model(one).sum()))(x).sum())
            optimizer = torch.optim.SGD(model.parameters())
            for is_loud in False, True:
                (traced(x).half() * (1e6 if is_loud else 1)).sum().backward()  # product
                optimizer.step()
            assert all(a is b for a, b in zip(traced.parameters(), model.parameters()))
    """).run_both_ways()
    assert project.only_incident().finding.line == project.line("product")


def test_closing_undoes_every_change_to_torch(project):
    def patched():
        return nn.Module._call_impl, torch.Tensor.backward, torch.amp.GradScaler.step

    before = patched()
    project.write("with recording():\n model(batch())").run()
    assert patched() == before and private.count_function_modes() == 0
    assert "saw no step" in project.told
    assert "saw no training step" in project.replay(status=2)


def test_a_model_that_the_job_lets_go_of_is_freed(project):
    names = project.write("""
        import gc, weakref
        with recording():
            optimizer = torch.optim.SGD(model.parameters())
            model(batch()).sum().backward()
            optimizer.step()
            weight = weakref.ref(model[0].weight)
            del model, optimizer
            gc.collect()
            is_freed = weight() is None
    """).run()
    assert names["is_freed"]


def test_the_copy_on_which_a_step_is_repeated_is_freed(project):
    names = project.write("""
        import gc

        class Norm(nn.BatchNorm1d):
            pass

        model = nn.Sequential(model, Norm(8))
        with recording():
            optimizer = torch.optim.SGD(model.parameters())
            for scale in 1.0, 1.0, float("inf"):
                model(batch() * scale).sum().backward()
                optimizer.step()
        gc.collect()
        norms = [each for each in gc.get_objects() if type(each) is Norm]
    """).run()
    assert names["norms"] == [names["model"][1]]


@pytest.mark.parametrize(
    ("owner", "name", "error", "reason", "status"),
    [
        (torch, "save", OSError(errno.ENOSPC, "No space left on device"), "No space left", 2),
        (incidents, "repeat_step", KeyError("planted"), "an error in its own code", 1),
    ],
)
def test_its_own_failure_switches_it_off_with_one_message(
    project, monkeypatch, owner, name, error, reason, status
):
    def fail(*args):
        raise error

    monkeypatch.setattr(owner, name, fail)
    project.write("train(loud=[3, 6])").run_both_ways()
    assert project.told.count("switched itself off") == 1 and reason in project.told
    assert not list(project.box.rglob("*.partial"))
    assert "The recorder stopped at step 3" in project.replay(status=status)


def test_a_real_write_that_fails_is_told_as_that(project):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    project.write(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, {limits[1]}))
        try:
            train(loud=[3], steps=5)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, {limits})
    """).run()
    assert "cannot write to" in project.told and "File too large" in project.told


@pytest.mark.slow
def test_a_script_that_records_does_not_do_so_under_ampcheck_run(project):
    project.write("train(loud=[3], steps=5)")
    done = project.python("-m", "ampcheck", "run", "--unprotected", "train.py")
    assert "forward-overflow" in done.stderr and not project.box.exists()


def test_a_folder_that_cannot_be_made_does_not_stop_the_job(project):
    project.box.write_text("a file")
    project.write("train(loud=[3])").run_both_ways()
    assert project.told.count("\n") == 1 and "cannot write to" in project.told
    assert project.box.read_text() == "a file"


def test_a_folder_does_not_outgrow_its_limit_or_hold_a_fault_twice(project, monkeypatch):
    project.write("train(loud=[3])").run()
    project.run()
    assert "forward-overflow" in project.told and project.only_incident().scope
    monkeypatch.setattr(folder, "MOST_BYTES", 1000)
    project.write("train(loud=[4])").run()
    assert "reached its limit" in project.told
    assert len(list(project.box.rglob("*.pt"))) == 2


def test_a_kill_in_the_middle_of_a_write_leaves_a_folder_that_can_be_read(project):
    project.write("""
        import signal

        def save_half(data, file, save=torch.save):
            save(data, file)
            if "replay" in file.name:
                file.truncate(file.tell() // 2)
                os.kill(os.getpid(), signal.SIGKILL)

        torch.save = save_half
        train(loud=[3])
    """).python("train.py", status=-signal.SIGKILL)
    with project.file("timeline.jsonl").open("a") as timeline:
        timeline.write('{"schema": 1, "ste')
    assert [each.name for each in project.box.rglob("*.pt")] == ["batch.pt"]
    told = project.replay("--html", "run.html", status=2)
    assert "not-finite at step 3" in told and "the job ended before" in told
    assert "Loss scale" in (project.path / "run.html").read_text()


def test_the_command_runs_a_script_as_python_does(project):
    project.write("""
        import signal
        print(sys.argv[1:], __name__, torch.get_num_threads(), signal.getsignal(signal.SIGTERM))
        train(loud=[3])
        sys.exit(7)
    """)
    project.edit("import torch\n", "os.environ['OMP_NUM_THREADS'] = '2'\nimport torch\n")
    command = "-m", "ampcheck", "record", "--out", "box", "train.py", "--plain", "--out", "x"
    done = project.python(*command, status=7)
    assert done.stdout == f"['--plain', '--out', 'x'] __main__ 2 {signal.SIG_DFL}\n"
    assert f"train.py:{project.line('scores')} in module `2`" in done.stderr
    assert folder.read_folder(project.box)[0].job.command == list(command[5:])
    assert sorted(each.name for each in project.path.iterdir()) == ["box", "train.py"]


def test_the_script_stays_main_for_its_threads_and_shows_its_own_traceback(project):
    project.write("""
        import pickle, threading

        def save():
            threading.main_thread().join()
            with open("model.pkl", "wb") as file:
                pickle.dump(model, file)
            print("saved", sys.argv[1:])

        threading.Thread(target=save).start()
        train(steps=2)
        raise BrokenPipeError("the job's own")
    """)
    plain = project.python("train.py", "--local-rank=3", "--plain", status=1)
    command = "-m", "ampcheck", "--local-rank=3", "record", "train.py", "--plain"
    done = project.python(*command, status=1)
    assert (done.stdout, done.stderr) == (plain.stdout, plain.stderr)
    assert "saved" in done.stdout and "the job's own" in done.stderr


def test_processes_with_equal_ids_share_a_folder(project):
    for _ in range(3):
        project.write("train(steps=1)").run()
    assert len(folder.read_folder(project.box)) == 3


@pytest.mark.parametrize(
    ("change", "is_repeated"),
    [
        ("type(self).calls += 1", True),
        ("Tally.latest = Counting.calls = Counting.calls + 1", True),
        ("self.history.append(1)", False),
        ("Tally.note()", False),
    ],
)
def test_the_repeat_leaves_class_attributes_as_they_are(project, change, is_repeated):
    project.write(f"""
        class Tally:
            notes, latest = [], 0
            {"" if is_repeated else "note = classmethod(lambda cls: cls.notes.append(1))"}

        class Counting(nn.Module):
            calls, history = 0, []

            def forward(self, x):
                {change}
                return x

        model.insert(0, Counting())
        train(loud=[3], steps=5)
        print(Counting.calls, Counting.history, Tally.notes, Tally.latest)
    """).run_both_ways()
    assert ("forward-overflow" in project.told) == is_repeated
    assert ("would share the class attribute" in project.told) != is_repeated


def test_a_job_that_dies_at_a_nan_is_not_called_healthy(project):
    project.write("""
        def compute_loss(x, step):
            loss = F.mse_loss(model(x).float(), x[..., :8])
            if not loss.isfinite():
                os._exit(3)
            return loss

        train(loud=[3])
    """).python("train.py", status=3)
    told = project.replay(status=2)
    assert "still running, or it was killed" in told and "no incident" not in told


@pytest.mark.parametrize("step", [0, 2])
def test_a_script_may_clear_the_folder(project, step):
    project.write(f"""
        import shutil

        def compute_loss(x, step):
            if step == {step}:
                shutil.rmtree("box", ignore_errors=True)
            return F.mse_loss(model(x).float(), x[..., :8])

        train(loud=[3])
    """).run()
    told = project.replay(status=1)
    assert "It happens again" in told and ("found its folder cleared" in told) == bool(step)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("model(torch.ones(3))", 1),
        pytest.param("model(batch()).backward()", 1, marks=pytest.mark.slow),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("float(model(batch()).sum())", 0),
    ],
)
def test_errors_and_warnings_show_the_jobs_own_lines(project, ending, status):
    project.write(f"train(steps=1)\n{ending}")
    plain = project.python("train.py", "--plain", status=status)
    done = project.python("-m", "ampcheck", "record", "train.py", "--plain", status=status)
    assert done.stderr == plain.stderr
