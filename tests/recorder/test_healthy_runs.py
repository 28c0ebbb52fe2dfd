"""Healthy runs of many kinds, of 2,000 steps each in bf16, report no spike."""

import math
from collections import deque

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

import ampcheck
from ampcheck.recorder.folder import read_folder

STEPS = 2000


def mlp(inputs, outputs, width=32):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(),
        nn.Linear(width, outputs),
    )  # fmt: skip


def update(optimizer, compute_loss):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = compute_loss()
    loss.backward()
    optimizer.step()


def fit(model, compute_loss, optimizer=None, schedule=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(STEPS):
        update(optimizer, compute_loss)
        if schedule:
            schedule.step()


def classes(size, noise=1.0):
    labels = torch.randint(8, (size,))
    return 2 * F.one_hot(labels, 16) + noise * torch.randn(size, 16), labels


def classify(model, size, noise=1.0):
    x, labels = classes(size, noise)
    return F.cross_entropy(model(x), labels)


def ring(size):
    angles = torch.randint(8, (size, 1)) * math.pi / 4
    return 2 * torch.cat([angles.cos(), angles.sin()], 1) + 0.1 * torch.randn(size, 2)


def gan():
    generator, critic = mlp(4, 2), mlp(2, 1)
    first, second = (
        torch.optim.Adam(m.parameters(), 1e-3, (0.5, 0.999)) for m in (critic, generator)
    )

    def fake():
        return generator(torch.randn(64, 4))

    for _ in range(STEPS):
        update(first, lambda: (F.softplus(-critic(ring(64))) + F.softplus(critic(fake()))).mean())
        update(second, lambda: F.softplus(-critic(fake())).mean())


def policy_gradient():
    """An agent steers a point to the origin, in episodes of eight moves."""
    policy = mlp(2, 4)
    moves = 0.3 * torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])

    def episode():
        place, chosen, rewards = torch.randn(16, 2), [], []
        for _ in range(8):
            choice = torch.distributions.Categorical(logits=policy(place).float())
            place = place + moves[action := choice.sample()]
            chosen.append(choice.log_prob(action))
            rewards.append(-place.norm(dim=1))
        returns = torch.stack(rewards).flip(0).cumsum(0).flip(0)
        return -(torch.stack(chosen) * (returns - returns.mean(1, keepdim=True))).mean()

    fit(policy, episode, torch.optim.Adam(policy.parameters(), 1e-3))


def q_learning():
    """With a replay buffer, and a target network whose updates make the loss jump."""
    values, target, memory = mlp(1, 2), mlp(1, 2), deque(maxlen=100)
    optimizer = torch.optim.Adam(values.parameters(), 1e-3)

    def error():
        memory.append(torch.rand(32, 1) * 2 - 1)
        state, action = memory[torch.randint(len(memory), ())], torch.randint(2, (32, 1))
        following = (state + 0.2 * action - 0.1).clamp(-1, 1)
        with torch.no_grad():
            wanted = (following > 0.9).float() + 0.9 * target(following).amax(1, keepdim=True)
        return F.smooth_l1_loss(values(state).gather(1, action).float(), wanted)

    for step in range(STEPS):
        update(optimizer, error)
        if step % 150 == 0:
            target.load_state_dict(values.state_dict())


def warm_restarts():
    model = mlp(16, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 300, 2)
    fit(model, lambda: classify(model, 64), optimizer, schedule)


def batches_of_two():
    model = mlp(16, 8)
    fit(model, lambda: classify(model, 2))


def nearly_separable_classes():
    """The loss goes to zero, and a rare hard example then stands far above it."""
    model = mlp(16, 8)
    fit(model, lambda: classify(model, 32, noise=0.35))


def language_model():
    chain = (3 * torch.randn(24, 24)).softmax(1)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True)
    model = nn.ModuleList([nn.Embedding(24, 16), layer, nn.Linear(16, 24)])
    optimizer = torch.optim.AdamW(model.parameters())

    def predict():
        words = [torch.randint(24, (8, 1))]
        for _ in range(torch.randint(3, 12, ())):
            words.append(chain[words[-1][:, 0]].multinomial(1))
        words = torch.cat(words, 1)
        mask = nn.Transformer.generate_square_subsequent_mask(len(words[0]) - 1)
        logits = model[2](layer(model[0](words[:, :-1]), mask))
        return F.cross_entropy(logits.mT, words[:, 1:])

    fit(model, predict, optimizer, lr_scheduler.OneCycleLR(optimizer, 1e-2, STEPS + 1))


def diffusion():
    model = mlp(3, 2)

    def denoise():
        time, noise = torch.rand(8, 1), torch.randn(8, 2)
        noisy = (1 - time).sqrt() * ring(8) + time.sqrt() * noise
        return F.mse_loss(model(torch.cat([noisy, time], 1)).float(), noise)

    fit(model, denoise)


def variational_autoencoder():
    """The weight of its divergence term rises in cycles."""
    model, steps = nn.ModuleList([mlp(16, 8), mlp(4, 16)]), iter(range(STEPS))

    def bound():
        x, _ = classes(32, 0.3)
        mean, log_variance = model[0](x).float().chunk(2, 1)
        again = model[1](mean + torch.randn(32, 4) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        return (again - x).square().sum(1).mean() + min(1, next(steps) % 500 / 250) * divergence

    fit(model, bound)


def convolutions_over_epochs():
    """The last batch of each epoch has three images."""
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 8)
    )
    data = torch.utils.data.TensorDataset(*classes(32 * 60 + 3))
    loader = torch.utils.data.DataLoader(data, 32, shuffle=True)
    batches = (batch for _ in range(STEPS) for batch in loader)

    def loss():
        x, labels = next(batches)
        return F.cross_entropy(model(x.view(-1, 1, 4, 4)), labels)

    fit(model, loss, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9))


def regression_with_heavy_tails():
    model, tails = mlp(16, 1), torch.distributions.StudentT(4.0)

    def loss():
        x = torch.randn(64, 16)
        return F.l1_loss(model(x).float(), x[:, :1] * x[:, 1:2] + tails.sample((64, 1)))

    fit(model, loss)


RUNS = [
    gan,
    policy_gradient,
    q_learning,
    warm_restarts,
    batches_of_two,
    nearly_separable_classes,
    language_model,
    diffusion,
    variational_autoencoder,
    convolutions_over_epochs,
    regression_with_heavy_tails,
]


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_a_healthy_run_reports_nothing(run, tmp_path, capsys):
    torch.manual_seed(0)
    with ampcheck.record(tmp_path):
        run()
    (recording,) = read_folder(tmp_path)
    assert capsys.readouterr().err == ""
    assert recording.curves[-1].last_step == STEPS - 1 and recording.curves[-1].loss
