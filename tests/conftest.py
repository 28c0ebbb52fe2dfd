import pytest
import torch

pytest.register_assert_rewrite("examining")

# Importing torch's test lists, the oracles, would freeze torch.backends' switches for all tests.
torch.backends.disable_global_flags = lambda: None
