from collections import UserDict, namedtuple
from dataclasses import dataclass

import torch

from ampcheck import Case
from ampcheck.run import batches
from ampcheck.run.batches import Batches, map_batch, tensors_of


def started(make_data, folder):
    source = Batches(0, folder)
    source.prepare(Case(name="data", make_model=list, make_data=make_data))
    return source


def test_tensors_are_found_however_they_are_nested():
    @dataclass(frozen=True)
    class Record:
        values: object

    pair = namedtuple("pair", "x name")(torch.ones(1), "kept")
    batch = {"a": [Record(UserDict(b=pair)), (torch.ones(1),)]}
    doubled = map_batch(lambda tensor: tensor * 2, batch)
    assert [tensor.item() for tensor in tensors_of([doubled, batch])] == [2, 2, 1, 1]
    assert doubled["a"][0].values["b"].name == "kept"


def test_short_data_is_cycled_and_a_step_cannot_spoil_it(tmp_path):
    source = started(lambda: (torch.tensor(n) for n in (1, 2)), tmp_path)
    source.get(0).zero_()
    assert [source.get(step).item() for step in range(5)] == [1, 2, 1, 2, 1]


def test_the_data_does_not_depend_on_what_training_draws(tmp_path):
    def endless():
        while True:
            yield torch.rand(())

    undisturbed = [started(endless, tmp_path).get(step) for step in range(3)]
    source, disturbed = started(endless, tmp_path), []
    for step in range(3):
        torch.rand(step + 1)
        disturbed.append(source.get(step))
    assert disturbed == undisturbed
    assert len(set(map(float, disturbed))) == 3


def test_batches_past_the_limit_wait_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "HELD_BYTES", 1000)
    source = started(lambda: (torch.full((100,), float(n)) for n in range(9)), tmp_path)
    assert [source.get(step)[0].item() for step in (8, 0, 5)] == [8, 0, 5]
    assert len(list(tmp_path.iterdir())) == 7
