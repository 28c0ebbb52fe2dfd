"""Loader workers that start as on macOS and Windows, and on Linux from Python 3.14."""

import multiprocessing

from checking import assert_quiet, examine, write_model

POINTS = """
    torch.multiprocessing.set_start_method("spawn")

    class Points(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return torch.randn(16), index % 4

    def collate(points):
        return torch.utils.data.default_collate(points)

    def make_data():
        assert torch.multiprocessing.get_start_method() == "spawn"
        return torch.utils.data.DataLoader(Points(), 16, num_workers=1, collate_fn=collate)
"""


def test_a_spawned_worker_finds_what_the_model_module_defines(tmp_path):
    before = multiprocessing.get_start_method(allow_none=True)
    assert_quiet(examine(write_model(tmp_path, POINTS), checks=["runs"], steps=4))
    assert multiprocessing.get_start_method(allow_none=True) == before
