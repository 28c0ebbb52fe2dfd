"""The models that numerics.py times."""

from itertools import repeat

import torch
import transformers as hf

from ampcheck import Case

hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()
T5 = "google/flan-t5-small"
QUESTIONS = {
    "Translate to French: The library closes at six.": "La bibliothèque ferme à six heures.",
    "Which is heavier, a feather or a brick?": "A brick.",
    "Summarize: The train was late because snow had blocked the line.": "Snow delayed the train.",
    "Is this polite? Thank you for waiting.": "yes",
}


def bert():
    name = "google-bert/bert-base-uncased"
    return hf.AutoModelForSequenceClassification.from_pretrained(name).train()


def resnet():
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=2)).train()


def sentences(batch, length):
    while True:
        words = torch.randint(2000, 6000, (batch, length))
        yield {"input_ids": words, "labels": words[:, 1] % 2}


def pictures():
    while True:
        yield {"pixel_values": torch.randn(4, 3, 128, 128), "labels": torch.randint(2, (4,))}


def questions():
    tokenize = hf.AutoTokenizer.from_pretrained(T5)
    texts, answers = list(QUESTIONS), list(QUESTIONS.values())
    return repeat(dict(tokenize(texts, text_target=answers, padding=True, return_tensors="pt")))


def case(name, make_model, make_data, **settings):
    return Case(
        name=name,
        make_model=make_model,
        make_data=make_data,
        make_optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=2e-5),
        AMPCHECK=settings,
    )


CASES = [
    case("bert_step", bert, lambda: sentences(4, 128)),
    case("resnet_step", resnet, pictures),
    case("bert", bert, lambda: sentences(4, 32)),
    case(
        "flan_t5", lambda: hf.AutoModelForSeq2SeqLM.from_pretrained(T5).train(), questions, steps=8
    ),
]
