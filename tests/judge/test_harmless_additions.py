"""Nothing harmless that is added to a faulty model excuses its fault, or fails its fixed twin."""

from itertools import product
from random import Random

import pytest
from checking import complaints, examine, write_model
from faulty import FAULTY, settings_of

AFTER_THE_FIRST_LAYER = """
def make_model(make=make_model):
    model = make()
    layer = next(each for each in model.modules() if isinstance(each, nn.Linear))
    width = layer.out_features
    table = torch.randn(width, width, generator=torch.Generator().manual_seed(0)).to(layer.weight)
    if IS_TRAINED:
        layer.table = nn.Parameter(0.01 * table, layer.weight.requires_grad)
    else:  # Some of the steps expect every parameter of the model to have a gradient.
        layer.frozen = [nn.Parameter(0.01 * table, requires_grad=False)]
    layer.register_forward_hook(after_the_layer)
    return model

def after_the_layer(layer, inputs, output):
    if isinstance(output, tuple):
        return *output[:-1], added(layer, output[-1])
    return added(layer, output)
"""
ADDITIONS = {
    "a router": AFTER_THE_FIRST_LAYER
    + """
IS_TRAINED = True

def added(layer, output):
    return output + layer.table[output.argmax(-1)].to(output.dtype)
""",
    "a frozen layer": AFTER_THE_FIRST_LAYER
    + """
IS_TRAINED = False

def added(layer, output):
    return output + F.linear(output.tanh(), layer.frozen[0].to(output)).to(output.dtype)
""",
    "a logged series from zero": AFTER_THE_FIRST_LAYER
    + """
IS_TRAINED, SERIES = False, []

def added(layer, output):
    SERIES.append((output.detach().float().tanh().mean() * len(SERIES)).item())
    return output
""",
    "an unrelated try": AFTER_THE_FIRST_LAYER
    + """
IS_TRAINED = False

def added(layer, output):
    try:
        {}["option"]
    except KeyError:
        return output
""",
    "noise in the optimizer": """
def make_optimizer(model, make=globals().get("make_optimizer")):
    made = make(model) if make else torch.optim.AdamW(model.parameters())

    @torch.no_grad()
    def shake(optimizer, args, kwargs):
        if not getattr(optimizer, "found_inf", 0):
            for p in optimizer.param_groups[0]["params"]:
                p.add_(torch.randn_like(p), alpha=1e-9)

    for optimizer in made if isinstance(made, list | tuple) else [made]:
        if isinstance(optimizer, torch.optim.Optimizer):
            optimizer.register_step_pre_hook(shake)
    return made
""",
    "another container for state": """
class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner): self.inner = inner
    def __getattr__(self, name): return getattr(self.inner, name)
    def __getitem__(self, key): return self.inner[key]
    def __setitem__(self, key, value): self.inner[key] = value
    def __len__(self): return len(self.inner)
    def __iter__(self): return iter(self.inner)

for _name, _value in list(globals().items()):
    if _name.isupper() and _name != "AMPCHECK" and type(_value) in (list, dict):
        globals()[_name] = Slotted(_value)
""",
}
PAIRS = list(product(FAULTY, ADDITIONS))
IN_CI = set(Random(0).sample(PAIRS, 24))


@pytest.mark.parametrize(
    ("name", "addition"),
    [pytest.param(*pair, marks=[] if pair in IN_CI else pytest.mark.slow) for pair in PAIRS],
)
def test_the_fault_still_fails_and_its_twin_still_passes(tmp_path, name, addition):
    model = FAULTY[name]
    changes = model.changes + ADDITIONS[addition]
    faulty = examine(write_model(tmp_path, changes), model.mode, **settings_of(model))
    assert faulty[model.check].outcome == "failed", faulty[model.check].reason
    fixed = examine(write_model(tmp_path, changes, fixed=True), model.mode, **settings_of(model))
    assert complaints(fixed) == {} and fixed[model.check].outcome == "passed"
