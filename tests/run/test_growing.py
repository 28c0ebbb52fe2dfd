"""Batches of the production size are joined from the data's own examples."""

import pytest
import torch

from ampcheck.errors import InputError
from ampcheck.run.growing import grown


def batch(start):
    ids = torch.arange(start, start + 8).flip(0).view(2, 4)
    return {
        "ids": ids,
        "positions": torch.arange(4).expand(2, -1),
        "mask": torch.ones(2, 1, 4, 4).tril().bool(),
        "label": ids[:, 0],
        "temperature": torch.tensor(2.0),
    }


def test_examples_are_joined_end_to_end_and_other_tensors_follow():
    made = grown(batch(0), map(batch, range(8, 800, 8)), (3, 10))
    assert made["ids"].shape == (3, 10) and made["ids"].unique().numel() == 30
    assert made["ids"][0].tolist() == [7, 6, 5, 4, 3, 2, 1, 0, 15, 14]
    assert made["positions"].equal(torch.arange(10).expand(3, -1))
    assert made["label"].equal(made["ids"][:, 0]) and made["temperature"] == 2
    assert made["mask"].shape == (3, 1, 10, 10)
    assert made["mask"][0, 0, -1].all() and not made["mask"][0, 0, 0, -1]


def test_every_distinct_example_is_used_and_a_repeat_is_no_copy():
    x = torch.randn(4, 8)
    made, labels = grown((x, torch.arange(4)), iter([(x, torch.arange(4))] * 9), (12,))
    assert made[:4].equal(x) and labels[:4].tolist() == [0, 1, 2, 3]
    assert len(made.unique(dim=0)) > 8 and labels.max() == 3


def test_an_axis_that_only_has_the_same_length_is_left_alone():
    images, masks = torch.randn(4, 4, 8, 8), torch.rand(4, 8, 8) > 0.5
    made = grown((images, masks, torch.randn(4, 4)), iter(()), (6, 4, 16, 24))
    assert [each.shape for each in made] == [(6, 4, 16, 24), (6, 16, 24), (6, 4)]


def test_a_time_major_batch_grows_on_its_loaders_axis():
    made = grown((torch.randn(7, 3, 5), torch.arange(3)), iter(()), (9,), loader_size=3)
    assert [each.shape for each in made] == [(7, 9, 5), (9,)]


def test_a_shape_with_too_many_axes_is_refused():
    with pytest.raises(InputError, match=r"\(2, 4\) cannot be brought to \(2, 4, 8\)"):
        grown(torch.ones(2, 4), iter(()), (2, 4, 8))


def test_a_batch_of_lists_gets_more_examples():
    def scenes(first):
        numbers = first, first + 1
        return [torch.full((3, 4, n), n) for n in numbers], [{"n": torch.ones(n)} for n in numbers]

    images, targets = grown(scenes(1), iter([scenes(3)]), (5,))
    assert (
        [image.shape[-1] for image in images] == [len(t["n"]) for t in targets] == [1, 2, 3, 4, 1]
    )
