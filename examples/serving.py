"""An embedding model that is only served. In float16, long inputs get embeddings of zero.

pytest --ampcheck examples/serving.py --ampcheck-profile t4 --ampcheck-mode fp16_true
"""

import torch
from torch import nn


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.EmbeddingBag(1000, 64, mode="sum", padding_idx=0)
        self.project = nn.Linear(64, 128)

    def forward(self, token_ids):
        pooled = self.project(self.tokens(token_ids))
        return pooled / pooled.square().sum(-1, keepdim=True).sqrt()


def make_model():
    return Embedder().eval()


def make_data():
    """Texts of 16 tokens, padded with zeros, and one that fills all 2,048 places."""
    batches = torch.randint(1, 1000, (4, 32, 2048))
    long_text = batches[2, 7].clone()
    batches[..., 16:] = 0
    batches[2, 7] = long_text
    return list(batches)


def compute_outputs(model, batch):
    return model(batch)
