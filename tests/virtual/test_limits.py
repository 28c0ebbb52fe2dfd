"""Which errors are put down to the simulator, and which to the code that it runs."""

import pytest

from ampcheck.virtual.limits import unsimulated_feature


def raised_in(filename):
    with pytest.raises(ZeroDivisionError) as caught:
        exec(compile("1 / 0", filename, "exec"))
    return caught.value


@pytest.mark.parametrize(
    ("filename", "feature"),
    [
        ("/env/lib/site-packages/triton/runtime/jit.py", "a Triton kernel"),
        ("/env/lib/site-packages/torch/utils/cpp_extension.py", "a CUDA extension"),
        ("/env/lib/site-packages/deepspeed/__init__.py", "DeepSpeed"),
        ("/env/lib/site-packages/transformer_engine/common/__init__.py", "Transformer Engine"),
        ("/env/lib/site-packages/tritonclient/http.py", None),
        ("/home/me/triton/model.py", None),
        ("/home/me/cupy.py", None),
    ],
)
def test_only_an_installed_package_is_beyond_the_simulator(filename, feature):
    assert unsimulated_feature(raised_in(filename)) == feature
