"""Samplers side by side on one model: its data, corner plots, mode weights and costs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from flowlib.inference.continuation import symmetry_of
from flowlib.models.description import constants
from flowlib.models.targets import posterior_of
from flowlib.plots import page
from flowlib.plots.lines import curves
from flowlib.plots.page import Html
from flowlib.plots.palette import INK, colour
from flowlib.results import clusters, corner
from flowlib.results.modes import mode_table
from flowlib.results.result import Result
from flowlib.results.scales import Scale, limits
from flowlib.results.summary import moments
from flowlib.targets.base import Target
from flowlib.targets.posterior import entry_name

MAX_DOTS = 4000
MAX_NAMES, MOST_IN_A_CORNER = 4, 5
MOST_COMPARED = 16  # coordinates by which a draw is given to a mode: those that differ most

Results = Mapping[str, Result]  # by method, as the palette names them. The last one is `infer`'s.


def data(target: Target) -> Html:
    """A model's first observed site, against the first of its arguments that is as long."""
    posterior = posterior_of(target)
    observed = {} if posterior is None else posterior.model.observations()
    if posterior is None or not observed:
        return page.text("This model has no observed site to draw.")
    name, y = next(iter(observed.items()))
    given = constants(posterior.model, observed).items()
    alike = ((label, x) for label, x in given if x.shape == y.shape)
    label, x = next(alike, ("row", np.arange(y.size)))
    stride = -(-y.size // MAX_DOTS)
    figure, axes = page.panel(label, name, width=6, height=2.4)
    axes.plot(x.ravel()[::stride], y.ravel()[::stride], "o", color=colour("truth"), markersize=4)
    return page.show(figure, "The data")


def entry_names(result: Result) -> list[str]:
    """Every entry of the continuous latents: the first of each site, then the second, and so on."""
    return [name for name, _ in _entries(result)]


def columns(sites: Mapping[str, np.ndarray], names: Sequence[str], result: Result) -> np.ndarray:
    """These entries of the result's sites, side by side on a last axis."""
    entries = dict(_entries(result))
    if unknown := [name for name in names if name not in entries]:
        raise ValueError(f"names holds {unknown[0]!r}, which is no entry of a latent site.")
    return np.stack([sites[entries[n][0]][(..., *entries[n][1])] for n in names], axis=-1)


def pairs(results: Results, names: Sequence[str]) -> Html:
    """A corner plot of some entries for each method, in the model's units and on shared axes."""
    if not 1 <= len(names) <= MAX_NAMES:
        raise ValueError(f"names must list 1 to {MAX_NAMES} entries; got {len(names)}.")
    last = [*results.values()][-1]
    rows = {m: (m, np.concatenate(columns(r.samples, names, last))) for m, r in results.items()}
    return of_draws(rows, names)


def of_draws(groups: Mapping[str, tuple[str, np.ndarray]], names: Sequence[str]) -> Html:
    """Every column of some draws, given as {title: (method, draws)}, on shared axes.

    Each group gets a corner plot. Where that would be too crowded, each column gets a histogram.
    """
    pooled = np.concatenate([x for _, x in groups.values()])
    if len(names) > MOST_IN_A_CORNER:
        return page.row((_marginal(groups, k, name) for k, name in enumerate(names)), least=140)
    shared = [corner.Column(_short(name), Scale.of([pooled[:, k]])) for k, name in enumerate(names)]
    side, panels = 4.1 if len(names) <= MAX_NAMES else 5.0, []
    for title, (method, x) in groups.items():
        figure = Figure(figsize=(side, side if len(names) > 1 else 2.6))
        corner.draw(figure, [corner.Group(x, colour(method), is_one_mode=False)], shared, INK)
        panels.append(page.show(figure, title))
    return page.row(panels)


def table(draws: np.ndarray, names: Sequence[str], prior_draws: np.ndarray, title: str) -> Html:
    """Each column's mean, deviation and 90% interval, and its width beside the prior's."""
    rows = []
    for name, own, before in zip(names, draws.T, prior_draws.T, strict=True):
        numbers = dict(zip(["mean", "sd", "5%", "95%"], moments(own), strict=True))
        narrowing = f"{before.std() / own.std():.1f}"
        rows.append({"parameter": name, **numbers, "prior's sd over this sd": narrowing})
    return page.table(rows, title)


def _marginal(groups: Mapping[str, tuple[str, np.ndarray]], column: int, name: str) -> Html:
    edges = np.linspace(*limits(np.concatenate([x[:, column] for _, x in groups.values()])), 31)
    centres = (edges[1:] + edges[:-1]) / 2
    lines = {
        title: (method, centres, np.histogram(x[:, column], edges, density=True)[0])
        for title, (method, x) in groups.items()
    }
    return curves(lines, name, labels=(name, "density"))


def mode_shares(results: Results) -> dict[str, np.ndarray]:
    """Each method's share of draws in each mode of the last one. A draw goes with its nearest."""
    last = [*results.values()][-1]
    labels = np.argmax([mode.members.ravel() for mode in last.modes], axis=0)
    with jax.enable_x64(True):
        fold = symmetry_of(last).fold
        each = [
            fold(last.target, np.concatenate(r.points_of(last.target))) for r in results.values()
        ]
    x = clusters.cut_at_gaps(np.concatenate(each), last.description.coordinate_periods)
    own = x[-len(labels) :]
    within = np.mean([own[labels == label].std(0) for label in np.unique(labels)], axis=0) + 1e-300
    telling = np.argsort(-own.std(0) / within)[:MOST_COMPARED]
    nearest = labels[KDTree((own / within)[:, telling]).query((x / within)[:, telling])[1]]
    parts = np.split(nearest, np.cumsum([len(rows) for rows in each])[:-1])
    shares = (np.bincount(part, minlength=len(last.modes)) / len(part) for part in parts)
    return dict(zip(results, shares, strict=True))


def modes(results: Results, title: str = "") -> Html | None:
    """`mode_shares` as a table with each mode's place, or None if there is one mode."""
    *others, (method, last) = results.items()
    if len(last.modes) < 2:
        return None
    header, *rows = mode_table(last.modes)
    shares, table = mode_shares(results), []
    for index, (number, weight, *places) in enumerate(rows):
        own = slice(index, index + 1 if index + 1 < len(rows) else None)
        theirs = {name: f"{shares[name][own].sum():.1%}" for name, _ in others}
        where = {f"{name} ": place for name, place in zip(header[2:], places, strict=True)}
        table.append({"mode": number, **theirs, method: weight, **where})
    return page.table(table, title)


def costs(results: Results, title: str = "") -> Html:
    """What each method delivered and what it spent, one column a method."""

    def facts(result: Result) -> dict[str, str]:
        r_hat = np.fmax.reduce(np.concatenate([value.ravel() for value in result.r_hat.values()]))
        evidence = "none"
        if result.log_evidence is not None:
            evidence = f"{result.log_evidence:.3f} ± {result.log_evidence_error:.3f}"
        return {
            "checks": page.verdict(result.problems),
            "least effective draws": f"{result.min_ess:,.0f}",
            "largest R-hat": f"{r_hat:.3f}",
            "log evidence": evidence,
            "gradients": f"{result.num_gradients:,}",
        }

    found = {method: facts(result) for method, result in results.items()}
    labels = next(iter(found.values()))
    return page.table(
        [{"": label} | {m: f[label] for m, f in found.items()} for label in labels], title
    )


def _entries(result: Result) -> list[tuple[str, Any]]:
    sites = [
        [(entry_name(site, index), (site, index)) for index in np.ndindex(draws.shape[2:])]
        for site, draws in result.samples.items()
        if site in result.description.latents
    ]
    return list(filter(None, itertools.chain(*itertools.zip_longest(*sites))))


def _short(name: str) -> str:
    """A label that fits under one panel, and keeps the index at its end."""
    return name if len(name) <= 16 else f"{name[:10]}…{name[-5:]}"
