"""The check `outputs`, and cases that only compute them."""

import pytest
from checking import by_check, examine, marked_lines, write_model

import ampcheck

SERVED = """
    del compute_loss

    def make_data():
        return list(torch.randn(3, 64, 16))

    def compute_outputs(model, batch):
        return model(batch)
"""
ONE_RUINED_ROW = """
    class Normalised(nn.Module):
        def forward(self, x):
            x = x.float() if FIXED else x
            return x / (x * x).sum(-1, keepdim=True, dtype=x.dtype).sqrt()  # fault

    def make_model():
        return nn.Sequential(nn.Linear(16, 64), Normalised()).requires_grad_(False)

    def make_data():
        batches = torch.randn(3, 4000, 16)
        batches[1, 17] *= 2000
        return list(batches)
"""
GENERATING = """
    import transformers as hf

    def make_model():
        config = hf.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, initializer_range=0.3)
        return hf.GPT2LMHeadModel(config).eval()

    def make_data():
        return [torch.randint(64, (16, 4))]

    def compute_outputs(model, tokens):
        return model.generate(tokens, max_new_tokens=6, do_sample=False, pad_token_id=0)
"""


def served(folder, changes, mode="fp16", fixed=False, checks="outputs", **settings):
    path = write_model(folder, SERVED + changes, fixed)
    return by_check(ampcheck.check(path, profiles="a100", modes=mode, checks=checks, **settings))


def test_a_case_that_only_serves_skips_the_checks_of_training(tmp_path):
    results = served(tmp_path, "", checks=None)
    assert {name for name, result in results.items() if result.outcome == "skipped"} == {
        "parity",
        "gradients",
        "scaler",
    }
    assert results["outputs"].outcome == results["memory"].outcome == "passed"
    assert results["outputs"].metrics["batches"] == 3
    assert 0 < results["outputs"].metrics["output_error"] < 0.01
    # Two layers, forward only.
    assert results["tensor_cores"].metrics["gflop"] == 2 * 64 * (16 * 32 + 32 * 4) / 1e9


def test_only_a_case_with_compute_outputs_gets_the_check(tmp_path):
    for changes, has_it in ("", False), ("compute_outputs = lambda m, b: m(b[0])", True):
        path = write_model(tmp_path, changes)
        results = by_check(ampcheck.check(path, profiles="a100", modes="bf16", steps=3))
        assert results["parity"].outcome == "passed" and ("outputs" in results) == has_it
    assert results["outputs"].outcome == "passed"


@pytest.mark.parametrize("mode", ["fp16", "fp16_true"])
def test_one_ruined_row_among_thousands_gets_its_line_and_a_tried_fix(tmp_path, mode):
    result = served(tmp_path, ONE_RUINED_ROW, mode)["outputs"]
    cause = result.findings[0]
    assert result.outcome == "failed" and "example 17 of batch 1" in result.reason
    assert (cause.code, cause.op, cause.module, cause.tried) == (
        "forward-overflow",
        "mul",
        "1",
        True,
    )
    assert cause.line in marked_lines(tmp_path / "model.py") and "passes" in cause.fix
    assert served(tmp_path, ONE_RUINED_ROW, mode, fixed=True)["outputs"].outcome == "passed"


def test_a_buffer_that_the_cast_of_the_model_rounds_is_found(tmp_path):
    changes = """
    class Waves(nn.Linear):
        def forward(self, x):
            rates = torch.linspace(0.1, 1, 16, device=x.device) if FIXED else self.rates.float()
            angles = torch.arange(2000, 2064, device=x.device)[:, None] * rates
            return super().forward(angles.sin().to(x.dtype))

    def make_model():
        model = Waves(16, 32)
        model.register_buffer("rates", torch.linspace(0.1, 1, 16))
        return model
    """
    result = served(tmp_path, changes, "bf16_true")["outputs"]
    assert (result.outcome, result.findings[0].code) == ("failed", "precision-loss")
    assert served(tmp_path, changes, "bf16_true", fixed=True)["outputs"].outcome == "passed"


def test_labels_may_differ_at_near_ties_and_not_otherwise(tmp_path):
    changes = """
    def make_data():
        return list(torch.randn(2, 2000, 16))

    def compute_outputs(model, batch):
        scores = model(batch)
        return {"labels": (scores + (0 if FIXED else 100)).argmax(1).tolist()}  # fault
    """
    ties = served(tmp_path, changes, "bf16", fixed=True)["outputs"]
    assert (ties.outcome, [finding.code for finding in ties.findings]) == ("passed", ["near-ties"])
    ruined = served(tmp_path, changes, "bf16")["outputs"]
    assert (ruined.outcome, ruined.findings[0].code) == ("failed", "precision-loss")
    assert ruined.findings[0].line in marked_lines(tmp_path / "model.py")


@pytest.mark.parametrize("mode", ["fp16_true", "bf16_true", "bf16"])
def test_generated_tokens_pass(tmp_path, mode):
    assert served(tmp_path, GENERATING, mode)["outputs"].outcome == "passed"


def test_masked_scores_are_not_taken_for_an_error(tmp_path):
    changes = """
    def compute_outputs(model, batch):
        scores, is_hidden = model(batch), batch[:, :4] > 1
        lowest = torch.finfo(scores.dtype).min
        return scores.masked_fill(is_hidden, lowest), scores.masked_fill(is_hidden, -torch.inf)
    """
    assert served(tmp_path, changes)["outputs"].outcome == "passed"


@pytest.mark.parametrize(
    ("outputs", "told"),
    [
        ("[str(model(batch).shape), None]", "returned no numbers"),
        ("model(batch) * __import__('secrets').randbelow(2**20) / 2**20", "between two FP32 runs"),
        ("model(batch).log()", "In plain FP32 too"),
    ],
)
def test_outputs_that_cannot_be_compared_are_an_error(tmp_path, outputs, told):
    changes = f"    compute_outputs = lambda model, batch: {outputs}"
    result = served(tmp_path, changes, "bf16")["outputs"]
    assert result.outcome == "error" and told in result.reason


def test_a_nan_that_fp32_has_too_gets_its_op_line_and_step(tmp_path):
    changes = """
    def make_data():
        batches = [(x, x[:, :4].argmax(1)) for x in torch.randn(6, 32, 16)]
        batches[4][1].fill_(-100)
        return batches

    def compute_loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])  # fault
    """
    path = write_model(tmp_path, changes)
    [result] = ampcheck.check(path, profiles="t4", modes="fp16", checks="runs").results
    [cause] = result.findings
    assert (result.outcome, cause.op, cause.line in marked_lines(path)) == (
        "error",
        "nll_loss",
        True,
    )
    assert "step 4" in cause.message and "FP32 gives the same" in cause.message


def test_a_mask_in_floats_may_differ_at_a_near_tie(tmp_path):
    masking = """
    def compute_outputs(model, batch):
        scores = model(batch[0])
        tie = torch.tensor(1 + 2**-12, device=scores.device).to(scores.dtype)
        scores = torch.cat([scores, tie.expand(len(scores), 1)], 1)
        return (torch.cat([scores[:1], scores[1:] - 9]) > 1).float()
    """
    verdict = examine(write_model(tmp_path, masking), checks=["outputs"])["outputs"]
    assert (verdict.outcome, [f.code for f in verdict.findings]) == ("passed", ["near-ties"])


@pytest.mark.parametrize("layer", ["nn.Softmax(1)", "nn.LayerNorm(16)"])
def test_a_layer_with_nothing_to_cast_has_its_outputs_checked(tmp_path, layer):
    path = write_model(tmp_path, f"{SERVED}\n    make_model = lambda: {layer}")
    report = ampcheck.check(path, profiles="t4", modes="fp16,fp16_true", checks="runs,outputs")
    assert [result.outcome for result in report.results] == ["passed"] * 4


def test_a_model_without_parameters_can_fail_outputs(tmp_path):
    changes = """
    make_model = nn.Identity

    def compute_outputs(model, batch):
        return (4 * batch).exp()  # fault
    """
    path = write_model(tmp_path, SERVED + changes)
    verdict = examine(path, "fp16_true", checks="outputs")["outputs"]
    assert (verdict.outcome, verdict.findings[0].code) == ("failed", "forward-overflow")
    assert verdict.findings[0].line in marked_lines(path)
