"""Checks one model as a script and as a module, and compares the outcomes and the wall time.

    python benchmarks/scripts.py [--model mlp|transformer|llama] [--rounds 3] [pytest's arguments]

Each round starts a new pytest for each form, in turn, so that start-up counts and both meet the
same load. Both get the same weights and batches, since those decide whether a control is needed.
The exit status is 1 if an outcome differs or the script takes over 1.3 times as long.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

MOST_RATIO = 1.3
MODELS = {
    "mlp": """
def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 8))

def make_data():
    torch.manual_seed(1)
    x = torch.randn(2048, 32)
    return shuffled(x, x[:, :8].argmax(1), batch_size=64)
""",
    "transformer": """
def make_model():
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(512, 128), *layers, nn.Flatten(), nn.Linear(32 * 128, 8))

def make_data():
    torch.manual_seed(1)
    x = torch.randint(512, (2048, 32))
    return shuffled(x, x[:, 0] % 8, batch_size=16)
""",
    "llama": """
from transformers import LlamaConfig, LlamaForCausalLM

class Llama(LlamaForCausalLM):
    def forward(self, tokens):
        return super().forward(tokens, use_cache=False).logits.transpose(1, 2)

def make_model():
    torch.manual_seed(0)
    sizes = dict(hidden_size=384, intermediate_size=1024, num_hidden_layers=6)
    return Llama(LlamaConfig(vocab_size=4096, **sizes, num_attention_heads=6)).train()

def make_data():
    torch.manual_seed(1)
    x = (torch.randint(4096, (2048, 1)) + torch.arange(65)) % 4096
    return shuffled(x[:, :-1], x[:, 1:], batch_size=4)
""",
}
MODULE = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

def shuffled(*tensors, batch_size):
    order = torch.Generator().manual_seed(2)
    return DataLoader(TensorDataset(*tensors), batch_size, shuffle=True, generator=order)
{model}
def train_step(model, batch, optimizer, scaler):
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = nn.functional.cross_entropy(model(batch[0].cuda()), batch[1].cuda())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss
"""
MAIN = """
model, loader = make_model().cuda(), make_data()
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
for epoch in range(100):
    for batch in loader:
        train_step(model, batch, optimizer, scaler)
    torch.save(model.state_dict(), "checkpoint.pt")
"""


def check(flag: str, text: str, arguments: list[str]) -> tuple[float, dict[str, str]]:
    """The seconds that pytest took, and each test's outcome."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "case.py").write_text(text)
        command = [sys.executable, "-m", "pytest", flag, "case.py", "--ampcheck-json=out.json"]
        start = perf_counter()
        subprocess.run([*command, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
        seconds = perf_counter() - start
        results = json.loads(Path(folder, "out.json").read_text())["results"]
    return seconds, {result["id"]: result["outcome"] for result in results}


def compare(name: str, rounds: int, arguments: list[str]) -> bool:
    module = MODULE.format(model=MODELS[name])
    modules, scripts = [], []
    for _ in range(rounds):
        seconds, expected = check("--ampcheck", module, arguments)
        modules.append(seconds)
        seconds, outcomes = check("--ampcheck-script", module + MAIN, arguments)
        scripts.append(seconds)
    ratios = [script / module for script, module in zip(scripts, modules, strict=True)]
    differing = [test for test in expected if outcomes.get(test) != expected[test]]
    print(
        f"{name}: module {median(modules):.1f} s, script {median(scripts):.1f} s, ratio "
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{len(expected) - len(differing)} of {len(expected)} outcomes equal (measured)",
        *(f"{test}: {expected[test]} against {outcomes.get(test)}" for test in differing),
        sep="\n  ",
    )
    return not differing and median(ratios) <= MOST_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    options, arguments = parser.parse_known_args()
    held = [compare(name, options.rounds, arguments) for name in options.model or MODELS]
    return not all(held)


if __name__ == "__main__":
    sys.exit(main())
