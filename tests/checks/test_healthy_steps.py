"""Steps as people write them, all of them right. None may raise an alarm."""

import pytest
import torch
from checking import assert_quiet, examine, write_model

STEPS = {
    "accumulation, clipping and the older spelling": """
        calls = 0

        def train_step(model, batch, optimizer, scaler):
            global calls
            calls += 1
            with torch.cuda.amp.autocast():
                loss = compute_loss(model, batch)
            scaler.scale(loss / 3).backward()
            if calls % 3 == 0:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad(set_to_none=False)
            return loss.item()
    """,
    "a scaler and a device chosen at import": """
        device = "cuda" if torch.cuda.is_available() else "cpu"
        own_scaler = torch.cuda.amp.GradScaler(init_scale=2.0**24)
        class_weights = torch.tensor([1.0, 2, 1, 1], device=device)

        def train_step(model, batch, optimizer, scaler):
            with torch.autocast(device):
                loss = F.cross_entropy(model(batch[0]), batch[1], weight=class_weights)
            return finish(loss, optimizer, own_scaler)
    """,
    "a critic that updates more often, with a gradient penalty": """
        calls = 0

        def make_model():
            def net(a, b):
                return nn.Sequential(nn.Linear(a, 32), nn.LeakyReLU(0.2), nn.Linear(32, b))

            return nn.ModuleList([net(16, 1), net(8, 16)])

        def make_optimizer(model):
            return [torch.optim.Adam(net.parameters(), 1e-3, (0.0, 0.9)) for net in model]

        def train_step(model, batch, optimizer, scaler):
            global calls
            calls += 1
            critic, generator = model
            real = batch[0].requires_grad_()
            with torch.autocast("cuda"):
                fake = generator(torch.randn(32, 8, device="cuda"))
                scores = critic(real)
            scaled = scaler.scale(scores.float().mean())
            (slope,) = torch.autograd.grad(scaled, real, create_graph=True)
            with torch.autocast("cuda"):
                penalty = (slope * 32 / scaler.get_scale()).norm(dim=1).sub(1).square().mean()
                loss = critic(fake.detach()).mean() - scores.mean() + penalty
            finish(loss, optimizer[0], scaler)
            if calls % 2 == 0:
                with torch.autocast("cuda"):
                    finish_with = -critic(fake).float().mean()
                finish(finish_with, optimizer[1], scaler)
            return loss
    """,
    "a fused optimizer and a scheduler in the textbook step": """
        def make_optimizer(model):
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1e-6)
    """,
    "foreach SGD with Nesterov momentum and a summed loss": """
        def make_optimizer(model):
            return torch.optim.SGD(model.parameters(), 1e-7, 0.9, nesterov=True, foreach=True)

        def compute_loss(model, batch):
            return 3e4 * F.cross_entropy(model(batch[0]), batch[1], reduction="sum")
    """,
    "sparse gradients": """
        def make_model():
            return nn.Sequential(nn.Embedding(50, 8, sparse=True), nn.Flatten(), nn.Linear(128, 4))

        def make_data():
            return [(x, x[:, 0] % 4) for x in torch.randint(50, (6, 32, 16))]

        def make_optimizer(model):
            sparse = torch.optim.SparseAdam(model[0].parameters())
            return sparse, torch.optim.Adam(model[2].parameters())
    """,
    "activation checkpointing with dropout": """
        from torch.utils.checkpoint import checkpoint

        def compute_loss(model, batch):
            h = checkpoint(lambda x: F.dropout(model[0](x)), batch[0], use_reentrant=False)
            logits = checkpoint(lambda h: model[2](F.dropout(h)), h, use_reentrant=True)
            return F.cross_entropy(logits, batch[1])
    """,
    "random numbers of every kind": """
        import random
        import numpy

        def compute_loss(model, batch):
            h = F.dropout1d(model[0](batch[0])[None], 0.3)[0] * random.uniform(0.5, 2)
            h = h + torch.randn_like(h) + torch.empty_like(h).uniform_() * numpy.random.rand()
            h = F.scaled_dot_product_attention(*[h[None, None] / 4] * 3, dropout_p=0.3)[0, 0]
            return F.cross_entropy(model[2](h), batch[1])
    """,
    "data that no seed controls": """
        import numpy

        def make_data():
            unseeded = numpy.random.default_rng()
            while True:
                x = torch.from_numpy(unseeded.standard_normal((32, 16), dtype="float32"))
                yield x, x[:, :4].argmax(1)
    """,
    "a bias before BatchNorm, and a layer that starts at zero": """
        def make_model():
            model = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))
            nn.init.zeros_(model[3].weight)
            return model

        def make_optimizer(model):
            return torch.optim.Adam(model.parameters(), lr=1e-2)
    """,
    "a packed GRU with dropout": """
        from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

        def make_model():
            recurrent = nn.GRU(4, 16, 2, batch_first=True, dropout=0.2)
            return nn.ModuleList([recurrent, nn.Linear(16, 4)])

        def compute_loss(model, batch):
            lengths = batch[1].cpu() + 1
            packed = pack_padded_sequence(batch[0].view(32, 4, 4), lengths, True, False)
            padded, _ = pad_packed_sequence(model[0](packed)[0], batch_first=True)
            return F.cross_entropy(model[1](padded[:, 0]), batch[1])
    """,
    "a loss scaler of the user's own": """
        scale = 2.0**22

        def train_step(model, batch, optimizer, scaler):
            global scale
            optimizer.zero_grad()
            loss = forward(model, batch)
            (loss * scale).backward()
            if all(p.grad.isfinite().all() for p in model.parameters()):
                for p in model.parameters():
                    p.grad /= scale
                optimizer.step()
            else:
                scale /= 2
            return loss
    """,
    "a guard around a scaler, and the scaled loss returned": """
        def train_step(model, batch, optimizer, scaler):
            optimizer.zero_grad()
            loss = scaler.scale(forward(model, batch))
            loss.backward()
            scaler.unscale_(optimizer)
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                scaler.step(optimizer)
            scaler.update()
            return loss
    """,
    "clipping scaled gradients at a scaled threshold": """
        def train_step(model, batch, optimizer, scaler):
            optimizer.zero_grad()
            loss = forward(model, batch)
            scaler.scale(loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1 * scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
            return loss
    """,
    "one batch that overflows late": """
        def make_data():
            inputs = [torch.randn(32, 16) for _ in range(12)]
            return [(x, x[:, :4].argmax(1), 200.0 if n == 7 else 1.0) for n, x in enumerate(inputs)]

        def compute_loss(model, batch):
            return batch[2] * F.cross_entropy(model(batch[0]), batch[1])
    """,
    "a loss that grows, so that the scale backs off many times in a row": """
        def make_data():
            inputs = [torch.randn(32, 16) for _ in range(12)]
            return [(x, x[:, :4].argmax(1), 1000.0 if n > 2 else 1.0) for n, x in enumerate(inputs)]

        def compute_loss(model, batch):
            return batch[2] * F.cross_entropy(model(batch[0]), batch[1])
    """,
    "a frozen bfloat16 part, a mask buffer and a lazy head": """
        def make_model():
            frozen = nn.Linear(16, 32).bfloat16().requires_grad_(False)
            model = nn.Sequential(frozen, nn.GELU(), nn.LazyLinear(4))
            model.register_buffer("mask", torch.tensor([0, 0, 0, 0, -torch.inf]))
            return model

        def compute_loss(model, batch):
            return F.cross_entropy(F.pad(model(batch[0]), (0, 1)) + model.mask, batch[1])
    """,
    "a frozen teacher that follows by moving average": """
        import copy

        def make_model():
            student = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
            return nn.ModuleList([student, copy.deepcopy(student).requires_grad_(False)])

        def train_step(model, batch, optimizer, scaler):
            finish(loss := forward(model[0], batch), optimizer, scaler)
            with torch.no_grad():
                for theirs, ours in zip(model[1].parameters(), model[0].parameters()):
                    theirs.lerp_(ours, 0.01)
            return loss
    """,
    "a temperature that is trained outside the model": """
        def make_optimizer(model):
            global temperature
            temperature = torch.ones((), device=model[0].weight.device, requires_grad=True)
            return torch.optim.Adam([*model.parameters(), temperature])

        def compute_loss(model, batch):
            return F.cross_entropy(model(batch[0]) * temperature, batch[1])
    """,
    "a softmax over many classes, most of them all but impossible": """
        def make_model():
            model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 400))
            model[2].bias.data[4:] = -40
            return model
    """,
    "a DataLoader with a worker and pinned memory": """
        def make_data():
            x = torch.randn(128, 16)
            rows = torch.utils.data.TensorDataset(x, x[:, :4].argmax(1))
            return torch.utils.data.DataLoader(rows, 32, True, num_workers=1, pin_memory=True)
    """,
    "a TorchScript function": """
        @torch.jit.script
        def shifted(x):
            return x + torch.ones(x.shape[1], device=x.device)

        def compute_loss(model, batch):
            return F.cross_entropy(shifted(model(batch[0])), batch[1])
    """,
}
if not hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript.
    del STEPS["a TorchScript function"]


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
@pytest.mark.parametrize("name", STEPS)
def test_no_alarm(name, mode, tmp_path):
    verdicts = examine(write_model(tmp_path, STEPS[name]), mode)
    assert_quiet(verdicts)
    assert verdicts["scaler"].outcome == ("passed" if mode == "fp16" else "skipped")


def test_a_step_that_updates_one_optimizer_twice_is_healthy(tmp_path):
    twice = """
    def train_step(model, batch, optimizer, scaler):
        for half in (slice(16), slice(16, None)):  # As a GAN's critic takes several turns.
            loss = finish(forward(model, [part[half] for part in batch]), optimizer, scaler)
        return loss
    """
    assert_quiet(examine(write_model(tmp_path, twice)))
