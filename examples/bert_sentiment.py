"""Pretrained BERT fine-tuned for sentiment, with a step written for a GPU. It is healthy.

pytest --ampcheck examples/bert_sentiment.py

It downloads the model, and takes some minutes on a laptop.
"""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "google-bert/bert-base-uncased"
REVIEWS = {
    "The bread was warm and the staff remembered our names.": 1,
    "We waited an hour for cold soup.": 0,
    "Small, bright and worth the detour.": 1,
    "The room smelt of damp and the key did not fit.": 0,
    "I have already booked a table for next month.": 1,
    "Overpriced, and nobody seemed to care.": 0,
    "Every dish was better than the last.": 1,
    "Nothing we ordered arrived as described.": 0,
}
# The numerics use the eight reviews. Memory and speed are estimated at a real batch size.
AMPCHECK = {"steps": 8, "batch_size": 256}


def make_model():
    return AutoModelForSequenceClassification.from_pretrained(NAME).train()


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=2e-5)


def make_data():
    batch = AutoTokenizer.from_pretrained(NAME)(list(REVIEWS), padding=True, return_tensors="pt")
    batch["labels"] = torch.tensor(list(REVIEWS.values()))
    return [batch]


def train_step(model, batch, optimizer, scaler):
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = model(**batch).loss
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    return loss
