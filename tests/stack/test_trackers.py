"""A trial reports nothing to the user's MLflow store, wandb folder or Comet server."""

import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from threading import Thread

import pytest
from scripting import LOOP

import ampcheck

SCRIPT = """
import lightning, torch, wandb
from lightning.pytorch.loggers import MLFlowLogger

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def training_step(self, x):
        loss = self.layer(x).square().mean()
        self.log("loss", loss)
        wandb.log({"loss": loss.item()})
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

assert wandb.init().disabled
logger = MLFlowLogger()
trainer = lightning.Trainer(precision="16-mixed", max_epochs=1, logger=logger, log_every_n_steps=1)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(64, 8), 8))
"""


def test_a_trial_reaches_neither_tracker(tmp_path):
    for name in "mlflow", "wandb":
        pytest.importorskip(name)
    project, store = tmp_path / "project", tmp_path / "store"
    project.mkdir(), store.mkdir()
    (project / "train.py").write_text(SCRIPT)
    users = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{store}/runs.db",
        "WANDB_MODE": "offline",
        "WANDB_DIR": str(store),
    }
    # A server is beyond the protection of files, so this store is left writable.
    options = ["--ampcheck-profile=t4", "--ampcheck-mode=fp16", "--ampcheck-steps=4", "-k", "runs"]
    options += ["-o", f"ampcheck_writable={store}", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "--ampcheck-script=train.py", *options]
    done = subprocess.run(
        command, cwd=project, env=os.environ | users, capture_output=True, text=True
    )
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout
    assert list(store.iterdir()) == []


@pytest.mark.skipif(not find_spec("comet_ml"), reason="needs comet_ml")
def test_a_comet_experiment_does_not_call_its_server(tmp_path, monkeypatch):
    calls = []

    class Noting(BaseHTTPRequestHandler):
        def do_GET(self):
            calls.append(self.path)
            self.send_error(404)

        do_POST = do_GET

    start = "import comet_ml\nexperiment = comet_ml.Experiment(api_key='key')\n"
    (tmp_path / "train.py").write_text(f"{start}{LOOP}experiment.log_metric('x', 1)\ntrain()")
    monkeypatch.chdir(tmp_path)
    with HTTPServer(("127.0.0.1", 0), Noting) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv(
            "COMET_URL_OVERRIDE", f"http://127.0.0.1:{server.server_port}/clientlib/"
        )
        report = ampcheck.check(script="train.py", profiles="t4", modes="fp16", checks="runs")
        server.shutdown()
    assert report.passed and not calls, report
