"""The FP32 reference does not break a healthy script, and no script is blamed for ampcheck."""

import pytest
from checking import assert_quiet
from scripting import DATA

BY_HAND = """
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for inputs, labels in [*loader, *loader]:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs.cuda().bfloat16()).float(), labels.cuda()).backward()
            optimizer.step()
"""
UNDER_AUTOCAST = """
        optimizer = torch.optim.AdamW(head.parameters())
        for inputs, labels in [*loader, *loader]:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.cross_entropy(head(base(inputs.cuda())), labels.cuda())
            loss.backward()
            optimizer.step()
"""
DRAWS_IN_VAIN = """
        base = nn.Linear(16, 32).cuda().bfloat16().requires_grad_(False)
        for weight in base.parameters():
            if (wide := weight.float()) is not weight:
                wide.normal_()
"""
HEALTHY = {
    "it asserts its dtypes": """
        class Net(nn.Linear):
            def forward(self, x):
                y = F.linear(x + self.table, self.weight.to(x.dtype), self.bias.type_as(x))
                assert y.dtype == self.table.dtype == torch.bfloat16 != y.float().dtype
                return y
        model = Net(16, 4).cuda()
        model.register_buffer("table", torch.rand(16).bfloat16().cuda())
        assert model.table.dtype == torch.bfloat16"""
    + BY_HAND,
    "it asserts what autocast gives": """
        class Head(nn.Linear):
            def forward(self, x):
                assert x.dtype == torch.bfloat16
                return super().forward(x)
        base, head = nn.Linear(16, 32).cuda(), Head(32, 4).cuda()"""
    + UNDER_AUTOCAST,
    "it builds its model under a 16-bit default": """
        torch.set_default_dtype(torch.bfloat16)
        model = nn.Linear(16, 4).cuda()
        torch.set_default_dtype(torch.float32)"""
    + BY_HAND,
    "it draws more numbers in 16 bits, before other weights": DRAWS_IN_VAIN
    + "        head = nn.Linear(32, 4).cuda()"
    + UNDER_AUTOCAST,
    "it draws more numbers in 16 bits, before its data": "\n        head = nn.Linear(32, 4).cuda()"
    + DRAWS_IN_VAIN
    + UNDER_AUTOCAST,
    "it draws more of NumPy's numbers in 16 bits": """
        import numpy
        base = nn.Linear(16, 32).cuda().bfloat16().requires_grad_(False)
        numpy.random.rand(base.weight.itemsize)
        head = nn.Linear(32, 4).cuda()
        head.weight.data.copy_(torch.from_numpy(numpy.random.randn(4, 32)) / 8)"""
    + UNDER_AUTOCAST,
    "its first call is inside vmap": """
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1)).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for inputs, _ in loader:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                slopes = torch.func.vmap(torch.func.jacrev(model))(inputs.cuda())
            (slopes.float() - 1).square().mean().backward()
            optimizer.step()
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_gets_its_reference(project, name):
    project.write(HEALTHY[name], start=DATA)
    verdicts = project.examine(["parity", "gradients"], "bf16", whole_script=False)
    assert_quiet(verdicts)
    assert 0 < verdicts["gradients"].metrics["gradient_error"] < 0.05


def test_a_script_that_asserts_its_dtype_still_has_its_faults_found(project):
    faulty = HEALTHY["it asserts its dtypes"].replace("return y", "return y + 300 - 300  # fault")
    project.write(faulty, start=DATA)
    verdict = project.verdict("gradients", mode="bf16")
    assert (verdict.outcome, verdict.findings[0].line) == ("failed", project.marked_line())
    # It has no autocast to leave.
    assert "autocast" not in verdict.findings[0].fix and "keep_fp32" not in verdict.findings[0].fix


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
def test_a_scaler_that_the_mode_disables_has_its_usual_state(project, mode):
    project.write("""
        for batch in loader:
            step(batch)
            print(scaler.state_dict()["scale"], scaler.state_dict()["growth_interval"])
            print(scaler._scale.item())
    """)
    assert_quiet(project.examine(["parity"], mode))


def test_batches_that_do_not_repeat_are_not_blamed_on_the_model(project):
    project.write("""
        for number, (inputs, labels) in enumerate(loader):
            order = int.from_bytes(open("/dev/urandom", "rb").read(4)) if number > 1 else 0
            shuffled = torch.randperm(256, generator=torch.Generator().manual_seed(order))[:32]
            step(dataset[shuffled])
    """)
    verdict = project.verdict("parity")
    assert verdict.outcome == "error" and "From step 2 on" in verdict.reason


def test_an_exception_that_only_watching_causes_is_not_blamed_on_the_script(project):
    project.write("""
        for batch in loader:
            assert not hasattr(torch.Tensor.tolist, "__wrapped__")
            step(batch)
    """)
    verdict = project.verdict()
    assert verdict.outcome == "error" and "limit of ampcheck" in verdict.reason
    assert "FP32 too" not in verdict.reason


def test_a_script_that_never_uses_the_gpu_is_ok_in_no_check(project):
    script = """
        model = nn.Linear(16, 4)  # fault
        optimizer = torch.optim.SGD(model.parameters())
        for inputs, labels in loader:
            with torch.autocast("cpu"):
                F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    """
    project.write(script, start=DATA)
    verdicts = project.examine(["runs", "parity", "memory", "speed"], "bf16")
    assert [verdict.outcome for verdict in verdicts.values()] == ["failed"] + ["skipped"] * 3
    cause = verdicts["runs"].findings[0]
    assert (cause.code, cause.line) == ("gpu-unused", project.marked_line())


@pytest.mark.parametrize("leave", ["os._exit(1)", "os.abort()"])
def test_a_script_that_dies_in_its_validation_only_in_16_bits_fails(project, leave):
    project.write(f"""
        for epoch in range(9):
            for batch in loader:
                step(batch)
            with torch.no_grad(), torch.autocast("cuda"):
                if (model(x.cuda()) * 1e6).isinf().any():  # fault
                    {leave}
    """)
    verdict = project.verdict()
    assert verdict.outcome == "failed"
    assert verdict.findings[0].line == project.marked_line() or "abort" in leave


def test_a_missing_update_before_continue_is_named(project):
    project.write("""
        for number, batch in enumerate(loader):
            optimizer.zero_grad()
            scaler.scale(forward(batch)).backward()
            scaler.unscale_(optimizer)
            if number == 2:
                continue
            scaler.step(optimizer)
            scaler.update()
    """)
    assert "scaler.update() on that path too" in project.verdict().findings[0].fix


def test_gradients_for_each_example_get_a_clear_error(project):
    script = """
        model = nn.Linear(16, 1).cuda()
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        def loss(weights, x):
            with torch.autocast("cuda"):
                return torch.func.functional_call(model, weights, (x,)).sum()
        for inputs, _ in loader:
            slopes = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, inputs.cuda())
            weights = {name: weights[name] - slopes[name].mean(0) for name in weights}
    """
    project.write(script, start=DATA)
    verdict = project.verdict()
    assert verdict.outcome == "error" and "torch.func.grad outside vmap" in verdict.reason
