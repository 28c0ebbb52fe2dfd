"""What the recorder costs, beside a plain step and transformers' DebugUnderflowOverflow.

    python benchmarks/recorder.py [--model bert|llama] [--mode bf16|fp16] [--rounds 21]

All variants train the same model in one process. Each round times one step of each in a shuffled
order, and a ratio is the median over the rounds of the ratio to that round's plain step. A second
plain step shows how much of a ratio is noise. On a CPU the clock is the process's own CPU time.
"""

import argparse
import math
import random
import statistics
import tempfile
import time
import tracemalloc
from contextlib import contextmanager, nullcontext
from itertools import accumulate

import torch
import transformers as hf
from transformers.debug_utils import DebugUnderflowOverflow

import ampcheck
from ampcheck.hooks.patching import Patches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
STEPS_BETWEEN_SAMPLES = 200


def bert(words):
    model = hf.BertForSequenceClassification(hf.BertConfig())
    return model, {"input_ids": words, "labels": words[:, 0] % 2}


def llama(words):
    config = hf.LlamaConfig(
        vocab_size=8000,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=8,
        num_attention_heads=8,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), {"input_ids": words, "labels": words}


class Job:
    def __init__(self, make_model, mode, batch_size, length):
        words = torch.randint(1000, 6000, (batch_size, length), device=DEVICE)
        self.model, self.batch = make_model(words)
        self.model.to(DEVICE).train()
        self.dtype = DTYPES[mode]
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-6, fused=True)
        self.scaler = torch.amp.GradScaler(DEVICE, 256.0, enabled=mode == "fp16")
        self.own_seconds = []

    def step(self):
        with torch.autocast(DEVICE, self.dtype):
            loss = self.model(**self.batch).loss
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    @contextmanager
    def recorded(self, is_sampled=False):
        """The recorder as it is deep into a run, in a step that it samples or in any other."""
        with tempfile.TemporaryDirectory() as folder, ampcheck.record(folder) as recorder:
            self.step_on_one_word()
            recorder._ranges.next_step = 0 if is_sampled else math.inf
            with nullcontext() if is_sampled else self.timing_inside(recorder):
                yield

    def step_on_one_word(self):
        """Gets the recorder's work for a first step out of the way, at little cost."""
        with torch.autocast(DEVICE, self.dtype):
            output = self.model(input_ids=self.batch["input_ids"][:1, :1]).logits
        weight = list(self.model.parameters())[-1]
        output.float().sum().backward(inputs=[weight])
        torch.optim.SGD([weight], 0.0).step()
        self.optimizer.zero_grad()

    @contextmanager
    def timing_inside(self, recorder):
        """Adds up the time in the recorder's hooks, which noise disturbs far less than a ratio."""
        self.own_seconds.append(0.0)

        def timed(original, *args):
            start = time.process_time()
            result = original(*args)
            self.own_seconds[-1] += time.process_time() - start
            return result

        with Patches() as patches:
            patches.wrap(recorder._taper, "_safely", timed)
            patches.wrap(recorder._updates, "on_attempt", timed)
            yield

    @contextmanager
    def debugged(self):
        DebugUnderflowOverflow(self.model)
        yield
        for module in self.model.modules():
            module._forward_hooks.clear()


def clock():
    if DEVICE == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes(job, variant):
    """Weights, moments and the peak of one step's tensors and Python objects."""
    moments = [each for state in job.optimizer.state.values() for each in state.values()]
    resident = sum(each.nbytes for each in [*job.model.parameters(), *moments])
    with variant():
        tracemalloc.start()
        job.step()
        in_python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    with variant(), torch.profiler.profile(profile_memory=True) as profiler:
        job.step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    changes = [each.nbytes() for each in events if each.name() == "[memory]"]
    return resident + in_python + max(accumulate(changes))


def median_and_interval(values):
    """With a 95% confidence interval for the median, from the order of the values."""
    ordered = sorted(values)
    outside = max(0, math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values))))
    return f"{statistics.median(values):.3f} ({ordered[outside]:.3f} to {ordered[~outside]:.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=("bert", "llama"), action="append")
    parser.add_argument("--mode", choices=DTYPES, default="bf16")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--batch-size", type=int, default=4 if DEVICE == "cpu" else 32)
    parser.add_argument("--length", type=int, default=128)
    options = parser.parse_args()
    for name in options.model or ("bert", "llama"):
        job = Job(globals()[name], options.mode, options.batch_size, options.length)
        print(f"{name}, {options.mode}, {options.batch_size} x {options.length} tokens, {DEVICE}")
        measure(job, options.rounds)


def measure(job, rounds):
    variants = {
        "plain": nullcontext,
        "plain again": nullcontext,
        "recorder": job.recorded,
        "recorder, sampled step": lambda: job.recorded(is_sampled=True),
        "DebugUnderflowOverflow": job.debugged,
    }
    seconds = {name: [] for name in variants}
    job.step()
    for _ in range(rounds):
        for name in random.sample(list(variants), len(variants)):
            with variants[name]():
                start = clock()
                job.step()
                seconds[name].append(clock() - start)
    plain, own = statistics.median(seconds["plain"]), statistics.median(job.own_seconds)
    print(f"  a plain step takes {1000 * plain:,.0f} ms")
    print(f"  the recorder's hooks take {1000 * own:.1f} ms, or {own / plain:.2%} of that")
    print(f"  one step in {STEPS_BETWEEN_SAMPLES} is sampled")
    plain_bytes = peak_bytes(job, nullcontext)
    for name in list(variants)[1:]:
        ratios = [a / b for a, b in zip(seconds[name], seconds["plain"], strict=True)]
        memory = peak_bytes(job, variants[name]) / plain_bytes
        print(f"  {name:<24} time {median_and_interval(ratios)}, memory {memory:.4f}", flush=True)


if __name__ == "__main__":
    main()
