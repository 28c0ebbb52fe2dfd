"""Pretrained models, fine-tuned for a few steps."""

import timm
import torch
import transformers as hf
from serving import classified, own_loss, served
from sklearn.datasets import load_sample_images
from torch.nn import functional as F

from ampcheck import Case

hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()
AMPCHECK = {"steps": 5, "batch_size": 40, "total_steps": 50_000}
SENTENCES = [
    "The bridge reopened a week early, and the buses went back to their old route.",
    "Nobody had told the cook, so dinner for forty arrived in an empty hall.",
    "She read the letter twice and then put the kettle on.",
    "By March the pond had thawed.",
]


def tokens(name, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(SENTENCES, padding=True, return_tensors="pt", **options))


def sentiments(name):
    return tokens(name) | {"labels": torch.tensor([1, 0, 1, 0])}


def continuations(name):
    batch = tokens(name)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def photographs(name):
    images = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    images = F.interpolate(images.permute(0, 3, 1, 2) / 127.5 - 1, (112, 112), mode="area")
    return {
        "pixel_values": torch.cat([images, images.flip(3)]),
        "labels": torch.tensor([0, 1, 0, 1]),
    }


def case(name, auto, make_batch, make_model=None, **options):
    return Case(
        name=name.split("/")[1],
        make_model=make_model or (lambda: auto.from_pretrained(name, dtype=torch.float32).train()),
        make_optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=2e-5),
        make_data=lambda: [make_batch(name)],
        **{"compute_loss": own_loss, "compute_outputs": served, **options},
    )


CLASSIFIER = hf.AutoModelForSequenceClassification
CASES = [
    case("sentence-transformers/all-MiniLM-L6-v2", CLASSIFIER, sentiments),
    case("intfloat/e5-small-v2", CLASSIFIER, sentiments),
    case("distilbert/distilbert-base-uncased", CLASSIFIER, sentiments),
    case("distilbert/distilgpt2", hf.AutoModelForCausalLM, continuations),
    case("google-t5/t5-small", hf.AutoModelForSeq2SeqLM, continuations),
    case("facebook/dinov2-small", hf.AutoModelForImageClassification, photographs),
    case("microsoft/resnet-50", hf.AutoModelForImageClassification, photographs),
    case(
        "timm/resnet18.a1_in1k",
        None,
        photographs,
        make_model=lambda: timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2),
        compute_loss=lambda model, b: F.cross_entropy(model(b["pixel_values"]), b["labels"]),
        compute_outputs=lambda model, batch: classified(model, batch["pixel_values"]),
    ),
]
