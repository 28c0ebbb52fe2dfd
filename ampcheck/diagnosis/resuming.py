"""Explains what a script loses when it resumes from its own checkpoint."""

from ampcheck.diagnosis.locate import finding
from ampcheck.hooks.sites import Site
from ampcheck.run.record import Run, SiteKind
from ampcheck.text import listed, number
from ampcheck.verdict import Finding


def _where_it_loads(again: Run) -> Site:
    return again.sites.get(SiteKind.WEIGHTS_LOADED) or again.sites[SiteKind.CHECKPOINT_READ]


def explain_changed_dtypes(again: Run, first: Run, names: list[str]) -> Finding:
    before, after = first.state[names[0]].dtype, again.state[names[0]].dtype
    message = f"The first run keeps {listed(names)} in {before}, and the resumed run in {after}."
    fix = f"Build or load the model in {before} when resuming too, as the first run does."
    is_of_the_optimizer = all(first.state[name].role == "moment" for name in names)
    if is_of_the_optimizer and (site := again.sites.get(SiteKind.OPTIMIZER_LOADED)):
        fix = (
            "An optimizer's load_state_dict() casts its state to the dtype of the weights. Put the "
            f"saved {before} tensors back into optimizer.state afterwards."
        )
        return finding(again, "resume-differs", site, message, fix)
    if SiteKind.WEIGHTS_ASSIGNED in again.sites:
        fix = "Call load_state_dict() without assign=True, so that it copies into the weights."
    return finding(again, "resume-differs", _where_it_loads(again), message, fix)


def explain_lost_moments(again: Run) -> Finding:
    message = (
        "The script goes on from trained weights, but the optimizer's moments are not those that "
        "it had when they were saved."
    )
    fix = "Save optimizer.state_dict() without casting it, and restore it with load_state_dict()."
    return finding(again, "resume-differs", _where_it_loads(again), message, fix)


def explain_forgotten_scale(again: Run, scale: float) -> Finding:
    message = f"The resumed run starts at a loss scale of {number(scale)}, whatever it was before."
    fix = "Save scaler.state_dict(), and restore it with scaler.load_state_dict()."
    return finding(again, "scaler-not-saved", _where_it_loads(again), message, fix)
