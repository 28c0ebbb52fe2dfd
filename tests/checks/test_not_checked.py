"""The summary says what no compared run reached."""

from checking import examine, marked_lines, write_model

import ampcheck

LATE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2)
        self.head, self.critic = nn.Linear(16, 4), nn.Linear(16, 1)

    def forward(self, x):
        if x.isnan().any():
            raise ValueError(x.sum())
        return self.head(self.attention(x, x, x)[0])

def make_model():
    return Net()

def make_optimizer(model):
    second = torch.optim.SGD(model.critic.parameters())  # fault
    return torch.optim.AdamW([*model.attention.parameters(), *model.head.parameters()]), second

def probabilities(model, batch):  # fault
    return model(batch[0]).softmax(-1)

steps = iter(range(10_000))

def train_step(model, batch, optimizers, scaler):
    if next(steps) == 5000:
        probabilities(model, batch)
        print(model.critic(batch[0]))  # fault
    return finish(forward(model, batch), optimizers[0], scaler)
"""


def test_an_optimizer_a_module_a_function_and_a_line_are_named(tmp_path):
    path = write_model(tmp_path, LATE)
    report = ampcheck.check(path, profiles="a100", modes="fp16", checks="parity", steps=3)
    assert report.passed and {each.severity for each in report.findings} == {"info"}
    assert [each.module for each in report.findings if each.module] == ["critic"]
    assert {each.line for each in report.findings if not each.module} == marked_lines(path)
    assert "probabilities() never ran" in str(report).partition("Not checked:")[2]


def test_require_coverage_fails_unless_the_finding_is_accepted(tmp_path):
    path = write_model(tmp_path, LATE)
    verdicts = examine(path, checks=["runs", "parity"], steps=3, require_coverage=True)
    assert [each.outcome for each in verdicts.values()] == ["failed", "passed"]
    accepted = {"require_coverage": True, "ignore": {"not-checked": "It starts late."}}
    assert examine(path, checks=["runs"], steps=3, **accepted)["runs"].outcome == "passed"


def test_nothing_is_said_when_all_has_run_in_some_compared_run(tmp_path):
    changes = """
    def make_data():
        for _ in range(100):
            x = torch.randn(32, 16)
            yield x, x[:, :4].argmax(1)
        yield torch.zeros(32, 16), torch.zeros(32).long()

    def probabilities(scores):
        return scores.softmax(-1)

    def compute_outputs(model, batch):
        return probabilities(model(batch[0]))
    """
    path = write_model(tmp_path, changes)
    report = ampcheck.check(path, profiles="a100", checks="runs", steps=3, require_coverage=True)
    assert report.passed and "Not checked" not in str(report)
