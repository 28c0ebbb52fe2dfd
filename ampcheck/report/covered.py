"""Says what a pass has covered: the batch's shape, the steps and the learning rates."""

from collections.abc import Iterator

from ampcheck.report.result import Result, by_case, case_labels

_LEADS = {
    "first_steps": "Compared",
    "full_size": "At full size",
    "long_run": "Later on",
    "equivalence": "Also compared with",
    "stand_ins": "Replaced by stand-ins",
}


def covered_lines(results: list[Result]) -> Iterator[str]:
    """Yields a paragraph for each case that has passed a numeric check, and then what to add."""
    labels, hints = case_labels(results), dict[str, None]()
    for case, own in by_case(results).items():
        told: dict[str, str] = {}
        for result in own:
            told = result.verdict.series.get("covered", {}) | told
        if sentences := [f"{lead}: {told[key]}." for key, lead in _LEADS.items() if key in told]:
            yield " ".join([f"{labels[case]}:"] * (len(labels) > 1) + sentences)
            hints |= dict.fromkeys(filter(None, [told.get("hint")]))
    yield from hints
