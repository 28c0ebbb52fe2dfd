"""How the zoo's models from transformers are trained and served."""


def own_loss(model, batch):
    return model(**batch).loss


def served(model, batch):
    """What a server would answer: the scores, and the labels or tokens that they choose."""
    output = model.eval()(**batch)
    scores = output["logits"] if "logits" in output else output["logits_per_image"]
    return scores, scores.argmax(-1)


def classified(model, images):
    scores = model.eval()(images)
    return scores, scores.argmax(-1)
