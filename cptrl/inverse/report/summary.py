"""The text summary of a fit."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, repeat
from typing import Any

import numpy as np
import pandas as pd

from cptrl.inverse.diagnostics.failures import FAILURE_MESSAGES, detect_random_responders
from cptrl.inverse.estimators.independent import Estimate
from cptrl.inverse.models.likelihood import Likelihood
from cptrl.utils.formatting import format_count, quote_value

_MAX_LISTED_SUBJECTS, _LINE_WIDTH = 20, 100
_QUARTILES = {"median": 0.5, "lower quartile": 0.25, "upper quartile": 0.75}


def format_summary(
    likelihood: Likelihood, scores: str, frame: pd.DataFrame, population: Any, notes: list[str]
) -> str:
    """Format a title line, the tables `Fit.to_frame()` and `Fit.population`, and the notes."""
    subjects, names = likelihood.subjects or [], list(likelihood.space.indices)
    title = format_count(round(likelihood.observations.counts.sum()), "response")
    title += f" of {format_count(len(subjects), 'subject')}" if subjects else ""
    title += f", {likelihood.space.preference.valuation} valuation: {scores}"
    parts = [f"{title}, {100 * likelihood.settings.confidence:.4g}% intervals"]
    if len(subjects) < 2:
        parts.append(_format_frame(frame.drop(columns="status").set_axis(names)))
    elif len(subjects) <= _MAX_LISTED_SUBJECTS:
        format_cell = "{0.estimate:.3g} ({0.lower:.3g}, {0.upper:.3g})".format
        cells = [format_cell(x) if x.status == "ok" else str(x.status) for x in frame.itertuples()]
        ids = [quote_value(subject)[1:-1] for subject in subjects]
        parts.append(pd.DataFrame(np.reshape(cells, (len(ids), -1)), ids, names).to_string())
    if population is not None:
        parts.append(f"The population:\n{_format_frame(population)}")
    elif len(subjects) > 1:
        groups = frame["estimate"].groupby(level="parameter", sort=False)
        columns = {name: groups.quantile(level) for name, level in _QUARTILES.items()}
        table = pd.DataFrame({**columns, "subjects": groups.count()})
        parts.append(f"Across the subjects with an estimate:\n{_format_frame(table)}")
    parts += [textwrap.fill(f"- {x}", _LINE_WIDTH, subsequent_indent="  ") for x in notes]
    return "\n".join(parts)


def format_subjects(subjects: Sequence[Any] | None, mask: Iterable[bool] = repeat(True)) -> str:
    """Join the quoted ids where `mask` is true, truncating a long list."""
    ids = list(map(quote_value, compress(subjects or (), mask)))
    return ", ".join(ids[:_MAX_LISTED_SUBJECTS]) + ", ..." * (len(ids) > _MAX_LISTED_SUBJECTS)


def list_notes(likelihood: Likelihood, estimate: Estimate, arbitrary: list[str]) -> Iterator[str]:
    """Describe fixed, tied and unidentified parameters, and subjects with unreliable results."""
    space, subjects, mask = likelihood.space, likelihood.subjects, estimate.no_estimate_mask
    if space.fixed_names:
        yield f"Fixed as given: {', '.join(space.fixed_names)}."
    for index in range(space.size):
        if len(tied := [name for name, i in space.indices.items() if i == index]) > 1:
            yield f"{' and '.join(tied)} are tied to one value."
    if unchanged := [name for name in space.select_names(mask.all(0)) if name not in arbitrary]:
        yield f"Not identified, and left as given: {', '.join(unchanged)}."
    if arbitrary:
        yield (
            f"Not identified: {', '.join(arbitrary)}. Very different values fit equally well,"
            " because they are confounded or at a bound. Fix one by leaving it out of free, or"
            " add other kinds of decision."
        )
    for failure, reason in FAILURE_MESSAGES.items():
        if count := estimate.failures.count(failure):
            ids = format_subjects(subjects, [x == failure for x in estimate.failures])
            yield f"No estimate for {format_count(count, 'subject')} ({ids}): {reason}."
    if estimate.population is None and (incomplete := (mask & ~mask.all(0)).any(-1)).any():
        yield (
            f"The quartiles lack estimates of {int(incomplete.sum())} of the {len(incomplete)}"
            " subjects, who are often the most extreme. Partial pooling gives them estimates."
        )
    if likelihood.model.shape[1] == 1 or likelihood.settings.pooling == "partial":
        return
    is_random = detect_random_responders(likelihood, estimate.theta, estimate.log_likelihoods)
    if any(flags := [x and not y for x, y in zip(is_random, estimate.failures, strict=True)]):
        suffix = f" of {format_subjects(subjects, flags)}" if subjects else ""
        yield (
            f"The responses{suffix} fit little better than random choice, so their intervals are"
            " unreliable. Check their coding, add more, or try another family."
        )


def _format_frame(frame: pd.DataFrame) -> str:
    frame = frame.replace(np.inf, np.nan).rename_axis(None)
    return frame.to_string(float_format="{:.4g}".format, na_rep="?")
