"""Mistakes with the loss scaler. Each has a faulty and a fixed form."""

import textwrap

import pytest
from checking import assert_fault

FAULTS = {}
STEP = """
def train_step(model, batch, optimizer, scaler):
    loss = forward(model, batch)
{}
    return loss
"""


def fault(name, code, body, before="", check="scaler"):
    """`body` is the step between its forward pass and its return."""
    step = STEP.format(textwrap.indent(textwrap.dedent(body), "    "))
    FAULTS[name] = textwrap.dedent(before) + step, check, code


fault(
    "clipping scaled gradients",
    "scaled-gradients-changed",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if FIXED:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_value_(model.parameters(), 0.5)  # fault
    scaler.step(optimizer)
    scaler.update()
""",
)
fault(
    "weight decay added to scaled gradients",
    "scaled-gradients-changed",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if FIXED:
        scaler.unscale_(optimizer)
    for p in model.parameters():
        p.grad = p.grad + 0.1 * p.detach()  # fault
    scaler.step(optimizer)
    scaler.update()
""",
)
fault(
    "a hook clamps scaled gradients",
    "scaled-gradients-changed",
    """
    finish(loss, optimizer, scaler)
""",
    before="""
    def make_model():
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
        if not FIXED:
            model[0].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))  # fault
        return model
""",
)
fault(
    "unscaling by hand as well",
    "scale-dependent",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    for p in model.parameters():
        p.grad.div_(1 if FIXED else scaler.get_scale())  # fault
    scaler.step(optimizer)
    scaler.update()
""",
)
fault(
    "a second loss left unscaled",
    "unscaled-loss",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    penalty = 0.01 * model[0].weight.square().sum()
    (scaler.scale(penalty) if FIXED else penalty).backward()  # fault
    scaler.step(optimizer)
    scaler.update()
""",
)
fault(
    "a loss scaled twice",
    "scale-dependent",
    """
    loss = loss if FIXED else scaler.scale(loss)  # fault
    finish(loss, optimizer, scaler)
""",
)
fault(
    "a penalty on scaled gradients",
    "scale-dependent",
    """
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(scaler.scale(loss), parameters, create_graph=True)  # fault
    inverse = 1 / scaler.get_scale() if FIXED else 1
    penalty = sum((g * inverse).square().sum() for g in gradients).sqrt()  # fault
    finish(loss + 0.1 * penalty, optimizer, scaler)
""",
)
fault(
    "a backward that ignores its gradient",
    "backward-ignores-scale",
    """
    finish(loss, optimizer, scaler)
""",
    before="""
    class Inject(torch.autograd.Function):
        @staticmethod
        def forward(ctx, output, gradient):
            ctx.save_for_backward(gradient)
            return gradient.square().sum()

        @staticmethod
        def backward(ctx, incoming):
            return ctx.saved_tensors[0] * (incoming if FIXED else 1), None  # fault

    def compute_loss(model, batch):
        output = model(batch[0]).float()
        return Inject.apply(output, (output.detach() - F.one_hot(batch[1], 4)) / 32)
""",
)
fault(
    "unscaling in the middle of accumulation",
    "scale-dependent",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if not FIXED:
        scaler.unscale_(optimizer)  # fault
    scaler.scale(forward(model, batch)).backward()
    scaler.step(optimizer)
    scaler.update()
""",
)
fault(
    "stepping directly after unscaling",
    "direct-step",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer) if FIXED else optimizer.step()  # fault
    scaler.update()
""",
)
fault(
    "stepping directly on gradients that were assigned by hand",
    "direct-step",
    """
    gradients = torch.autograd.grad(scaler.scale(loss), list(model.parameters()))
    for parameter, gradient in zip(model.parameters(), gradients):
        parameter.grad = gradient
    scaler.unscale_(optimizer)
    scaler.step(optimizer) if FIXED else optimizer.step()  # fault
    scaler.update()
""",
)
TWO_OPTIMIZERS = """
    def make_optimizer(model):
        return [torch.optim.Adam(model[n].parameters()) for n in (0, 2)]
"""
fault(
    "a second optimizer goes around the scaler",
    "direct-step",
    """
    model.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer[0])
    scaler.step(optimizer[1]) if FIXED else optimizer[1].step()  # fault
    scaler.update()
""",
    before=TWO_OPTIMIZERS,
)
fault(
    "joint clipping spreads one optimizer's overflow",
    "overflow-not-skipped",
    """
    model.zero_grad()
    scaler.scale(loss).backward()
    for each in optimizer:
        scaler.unscale_(each)
    for part in (model[0], model[2]) if FIXED else [model]:
        nn.utils.clip_grad_norm_(part.parameters(), 1.0)  # fault
    for each in optimizer:
        scaler.step(each)
    scaler.update()
""",
    before=TWO_OPTIMIZERS,
)
fault(
    "nan_to_num hides the overflow",
    "overflow-hidden",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if FIXED:
        scaler.unscale_(optimizer)
    for p in model.parameters():
        p.grad.nan_to_num_(0.0, 0.0, 0.0)  # fault
    scaler.step(optimizer)
    scaler.update()
""",
)
fault(
    "clipping raises on overflow",
    "raises-on-overflow",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=not FIXED)  # fault
    scaler.step(optimizer)
    scaler.update()
""",
)
fault(
    "gradients cleared only after a taken step",
    "gradients-not-cleared",
    """
    scaler.scale(loss).backward()
    before = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    if FIXED or scaler.get_scale() >= before:
        optimizer.zero_grad()  # fault
""",
)
fault(
    "a new scaler for each step",
    "scaler-rebuilt",
    """
    scaler = scaler if FIXED else torch.amp.GradScaler()  # fault
    finish(loss, optimizer, scaler)
""",
)
fault(
    "a constant given to update",
    "no-backoff",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update(None if FIXED else 1024.0)  # fault
""",
)
fault(
    "the scale is pinned where it should be capped",
    "no-backoff",
    """
    finish(loss, optimizer, scaler)
    if scaler.get_scale() > 1024 or not FIXED:
        scaler.update(1024.0)  # fault
""",
)
fault(
    "an overflow throws the whole scale away",
    "no-backoff",
    """
    before = scaler.get_scale()
    finish(loss, optimizer, scaler)
    if scaler.get_scale() < before and not FIXED:
        scaler.update(1.0)  # fault
""",
)
fault(
    "a guard hides the overflow from the scaler",
    "no-backoff",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if FIXED or all(p.grad.isfinite().all() for p in model.parameters()):
        scaler.step(optimizer)  # fault
        scaler.update()
""",
)
fault(
    "a scale that is only ever lowered",
    "no-growth",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    overflowed = not all(p.grad.isfinite().all() for p in model.parameters())
    scaler.update(None if FIXED or overflowed else scaler.get_scale())  # fault
""",
)
fault(
    "a growth interval of one",
    "scale-never-settles",
    """
    finish(loss, optimizer, scaler)
""",
    before="""
    AMPCHECK = {"steps": 30}

    def make_scaler():
        return torch.amp.GradScaler(growth_interval=2000 if FIXED else 1)  # fault
""",
)
fault(
    "a clipping threshold that remembers the overflow",
    "overflow-not-skipped",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    size = nn.utils.clip_grad_norm_(model.parameters(), sum(norms) / len(norms))  # fault
    if not FIXED or size.isfinite():
        norms.append(size.nan_to_num(torch.nan, torch.nan).item())
    scaler.step(optimizer)
    scaler.update()
""",
    before="norms = [1.0]\n",
)
fault(
    "a step size that remembers the overflow",
    "overflow-leaks",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    size = nn.utils.get_total_norm([p.grad for p in model.parameters()])  # fault
    size = size.nan_to_num(1e30, 1e30)
    for p in model.parameters():
        p.grad.div_(max(norms))
    if not FIXED or size < 1e30:
        norms.append(size.item())
    scaler.step(optimizer)
    scaler.update()
""",
    before="norms = [1.0]\n",
)
fault(
    "no scaler in float16",
    "no-scaler",
    """
    if FIXED:
        return finish(loss, optimizer, scaler)
    optimizer.zero_grad()
    loss.backward()  # fault
    optimizer.step()
""",
)
fault(
    "update is never called",
    "scaler-order",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)  # fault
    if FIXED:
        scaler.update()
""",
    check="runs",
)
fault(
    "two scalers for one optimizer",
    "scale-dependent",
    """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    (scaler if FIXED else other).scale(model[0].weight.square().mean()).backward()  # fault
    scaler.step(optimizer)
    scaler.update()
""",
    before="other = torch.amp.GradScaler(init_scale=128.0)",
)
SPIKE_GUARD = """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if FIXED:
        scaler.unscale_(optimizer)
    size = nn.utils.get_total_norm([p.grad for p in model.parameters()]){}
    {}
    scaler.update(None if FIXED else scaler.get_scale())
"""
fault(
    "a rate that follows the scaled norm",
    "scale-dependent",
    SPIKE_GUARD.format(
        "  # fault",
        "optimizer.param_groups[0]['lr'] = 1e-5 if size > 100 else 1e-3; scaler.step(optimizer)",
    ),
)
fault(
    "a guard against spikes reads the scaled norm",
    "scale-dependent",
    SPIKE_GUARD.format("", "size < 100 and scaler.step(optimizer)  # fault"),
    check="runs",
)
fault(
    "a disabled scaler",
    "no-scaler",
    "finish(loss, optimizer, scaler)",
    before="make_scaler = lambda: torch.amp.GradScaler(enabled=FIXED)  # fault",
)
RESUMING = """
    def save_state(model, optimizer, scaler):  # fault
        parts = {{"model": model, "optimizer": optimizer, "scaler": scaler}}
        return {{name: part.state_dict() for name, part in parts.items() if FIXED or name != "{}"}}

    def load_state(state, model, optimizer, scaler):
        parts = {{"model": model, "optimizer": optimizer, "scaler": scaler}}
        for name, saved in state.items():
            parts[name].load_state_dict(saved)
"""
FINISH = "finish(loss, optimizer, scaler)"
fault("the scaler is not saved", "scaler-not-saved", FINISH, RESUMING.format("scaler"))
fault("the optimizer is not saved", "resume-differs", FINISH, RESUMING.format("optimizer"))


def with_repeats_marked_slow():
    """`nox -s tests` keeps the first fault of each check and code."""
    seen = set()
    for name, (_, *kind) in FAULTS.items():
        yield pytest.param(name, marks=[pytest.mark.slow] if tuple(kind) in seen else [])
        seen.add(tuple(kind))


@pytest.mark.parametrize("name", list(with_repeats_marked_slow()))
def test_fault_is_caught_located_and_gone_when_fixed(name, tmp_path):
    assert_fault(tmp_path, *FAULTS[name])
