"""The project's sessions. `nox -l` lists them."""

import sys
from pathlib import Path

import nox

# nox may live in an environment of its own, where ampcheck is not installed.
sys.path.insert(0, str(Path(__file__).parent))
from ampcheck.gpu_session import check_on_gpu, users_python

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "virtualenv"

TORCH = "torch==2.13.0"
CUDA_BUILD = "torch==2.14.1"
ON_STUB = ["python", "tests/stub_driver/run.py", "-m", "pytest"]
VERSIONS = {"2.9.1": "3.11", "2.15.0": "3.13", "2.16.0": "3.14"}
"""Releases of torch, each with the Python that it is tested on."""
MODELS_ON_STUB = ["healthy_steps", "forward_faults", "scaler_faults"]
BEYOND_THE_STUB = ["sparse", "GRU", "DataParallel", "FFT", "decomposition"]
"""Words in the names of tests that need cuDNN, NCCL or the limits of CUDA's own kernels."""
HEALTHY_EXAMPLES = ["examples/digits.py", "examples/style_fixed.py", "examples/bert_sentiment.py"]


@nox.session
def tests(session: nox.Session) -> None:
    """Run the test suite, apart from its slow tests. Arguments after -- go to pytest."""
    run_tests(session, TORCH, "-m", "not slow")


@nox.session
def slow(session: nox.Session) -> None:
    """Run the tests that `tests` leaves out."""
    run_tests(session, TORCH, "-m", "slow")


def run_tests(session: nox.Session, torch: str, *selection: str) -> None:
    session.install(torch, "-e", ".[test]")
    # One thread a worker: the tests' models are too small to gain from more.
    arguments = session.posargs or ["-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
    session.run("pytest", *selection, *arguments, env={"OMP_NUM_THREADS": "1"})


@nox.session
def lint(session: nox.Session) -> None:
    """Check style with ruff, and the source's types with mypy."""
    session.install(
        "--no-compile", TORCH, "-e", ".", "nox", "mypy~=2.5.0", "types-psutil", "ruff~=0.17.8"
    )
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


@nox.session
def cpu(session: nox.Session) -> None:
    """Check the healthy examples on the CPU and on simulated GPUs."""
    session.install(TORCH, "-e", ".[examples]")
    modules = [f"--ampcheck={example}" for example in HEALTHY_EXAMPLES]
    session.run("pytest", *modules, *session.posargs, env={"CUDA_VISIBLE_DEVICES": ""})


@nox.session
def estimates(session: nox.Session) -> None:
    """Hold the estimates to the steps that were recorded on an H200, eager and compiled."""
    # The version that was recorded: later ones run other ops for several of the models.
    session.install(TORCH, "transformers==5.17.*", "-e", ".")
    session.run("python", "recordings/steps/score.py", *session.posargs)
    session.run("python", "recordings/steps/score.py", "--compiled", *session.posargs)


@nox.session
def zoo(session: nox.Session) -> None:
    """Check real architectures, and count the false alarms. Arguments after -- go to pytest."""
    session.install(CUDA_BUILD, "torchvision", "timm", "-e", ".[test]")
    report = f"{session.create_tmp()}/zoo.json"
    options = ["--ampcheck=zoo", "--ampcheck-profile=a100", f"--ampcheck-json={report}"]
    session.run("pytest", "-q", *options, *session.posargs, success_codes=[0, 1])
    session.run("python", "zoo/table.py", report)


@nox.session
@nox.parametrize("torch,python", list(VERSIONS.items()), ids=list(VERSIONS))
def torch_versions(session: nox.Session, torch: str) -> None:
    """Run the test suite on each end of the supported ranges of torch and Python."""
    if torch == "2.9.1":
        session.install("torchao==0.15.*")  # Later ones do not import there.
    run_tests(session, f"torch=={torch}", "-m", "not slow")


@nox.session(venv_backend="none")
def gpu(session: nox.Session) -> None:
    """Check models on the detected GPU, then compare the virtual GPU with it."""
    check_on_gpu(session, session.posargs or HEALTHY_EXAMPLES)
    session.run(users_python(), "-m", "pytest", "tests/gpu", external=True)


@nox.session
def stub(session: nox.Session) -> None:
    """Test the path for real GPUs on a stub driver. `-- --quick` leaves out the slow tests."""
    is_quick = "--quick" in session.posargs
    options = [each for each in session.posargs if each != "--quick"]
    options += ["-m", "not slow"] if is_quick else []
    # Only a small part of its 5 GB is ever imported, so Python compiles and caches that part.
    session.install("--no-compile", CUDA_BUILD, "-e", ".", "nox", "scikit-learn")
    session.env.update(OMP_NUM_THREADS="1", PYTHONDONTWRITEBYTECODE=None)
    tests = ["tests/cuda_build", "tests/virtual/test_signatures.py", "tests/gpu"]
    session.run(*ON_STUB, *tests, *options, env={"STUB_GPUS": "4"})
    if not is_quick:
        # These tests name the profile a100, which is measured where the detected card is one.
        models = [f"tests/checks/test_{name}.py" for name in MODELS_ON_STUB]
        selection = ["-k", " and ".join(f"not {word}" for word in BEYOND_THE_STUB)]
        machine = {"STUB_GPUS": "2", "STUB_CAPABILITY": "80"}
        session.run(*ON_STUB, *models, *selection, *options, env=machine)


@nox.session
def fastai(session: nox.Session) -> None:
    """Check a fastai script. Its torchvision needs torch's CUDA build: several GB to install."""
    session.install("-e", ".", "fastai")
    session.run("python", "-c", "import fastai.vision.all")  # The tests would skip without it.
    session.run("pytest", "tests/drivers/script/test_fastai.py", env={"OMP_NUM_THREADS": "1"})


@nox.session
def stack(session: nox.Session) -> None:
    """Check code that uses TRL, LoRA, bitsandbytes, Triton, FSDP, DeepSpeed and trackers."""
    libraries = ["trl", "peft", "datasets", "bitsandbytes", "triton", "keras", "deepspeed==0.20.4"]
    trackers = ["mlflow-skinny", "sqlalchemy", "alembic", "wandb", "comet_ml"]
    session.install(TORCH, "-e", ".[test]", *libraries, *trackers)
    # The tests would skip without them.
    session.run("python", "-c", "import bitsandbytes, mlflow, peft, torchao, triton, trl, wandb")
    tests = ["tests/stack", "tests/virtual/test_libraries.py", "tests/virtual/test_subclasses.py"]
    session.run("pytest", *(session.posargs or tests), env={"OMP_NUM_THREADS": "1"})
