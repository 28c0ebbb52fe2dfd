"""A child's end, which the sandbox keeps from interrupting calls, does not stall a thread."""

import sys

import pytest

import ampcheck

SCRIPT = """
import signal, threading, time
import torch

def work():
    time.sleep(0.1)  # By then the main thread waits.
    signal.pthread_kill(threading.main_thread().ident, signal.SIGCHLD)
    end = time.monotonic() + 0.1
    while time.monotonic() < end:
        (lambda: None)()

model = torch.nn.Linear(16, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
# A loader with workers installs a handler of SIGCHLD.
list(torch.utils.data.DataLoader(range(1), num_workers=1, multiprocessing_context="fork"))
for step in range(2):
    with torch.autocast("cuda", torch.bfloat16):
        model(torch.randn(4, 16).cuda()).float().square().mean().backward()
    optimizer.step()
    if step == 0:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It rests on how Linux restarts a wait.")
def test_a_thread_goes_on_when_the_waiting_main_thread_gets_sigchld(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    settings = {"profiles": "a100", "modes": "bf16", "checks": "runs", "steps": 2}
    assert ampcheck.check(script="train.py", timeout=30, **settings).passed
