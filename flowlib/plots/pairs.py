"""Samplers side by side on one model: its data, corner plots, mode weights and costs."""

import itertools
from collections.abc import Mapping, Sequence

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
from flowlib.results.entries import Entry
from flowlib.results.modes import mode_table
from flowlib.results.result import Result
from flowlib.results.scales import Scale, limits
from flowlib.results.statistics import thinned
from flowlib.results.summary import MOMENT_HEADER, moments
from flowlib.targets.base import Target

MAX_DOTS = 4000  # observations in the picture of the data
MAX_NAMES = 4  # entries in a corner plot of the usual size
MOST_IN_A_CORNER = 5  # entries in a larger one; with more, each gets a histogram instead
NUM_BINS = 30  # of such a histogram
MAX_LABEL = 16  # characters that fit under one panel
MOST_COMPARED = 16  # coordinates by which a draw is given to a mode: those that differ most

Results = Mapping[str, Result]
"""Results for one model, by method. The last is `infer`'s, with which the others are compared."""
Groups = Mapping[str, tuple[str, np.ndarray]]
"""{title: (method, draws)}, where the method sets the colour and draws are shaped (n, columns)."""


def data(target: Target) -> Html:
    """A model's first observed site, against the first of its arguments that has the same shape.

    Args:
        target: A NumPyro model with its data. If it has none, a sentence says so.
    """
    posterior = posterior_of(target)
    observed = {} if posterior is None else posterior.model.observations()
    if posterior is None or not observed:
        return page.text("This model has no observed site to draw.")

    ylabel, y = next(iter(observed.items()))
    xlabel = "row"
    x = np.arange(y.size)
    for name, argument in constants(posterior.model, observed).items():
        if argument.shape == y.shape:
            xlabel = name
            x = argument
            break

    figure, axes = page.panel(xlabel, ylabel, width=6, height=2.4)
    x = thinned(x.ravel(), MAX_DOTS)
    y = thinned(y.ravel(), MAX_DOTS)
    axes.plot(x, y, "o", color=colour("truth"), markersize=4)
    return page.show(figure, "The data")


def entry_names(result: Result) -> list[str]:
    """The names of the latents' entries: the first of each site, then the second, and so on.

    Args:
        result: Only its continuous latent sites are listed.
    """
    return [entry.name for entry in _latent_entries(result)]


def columns(sites: Mapping[str, np.ndarray], names: Sequence[str], result: Result) -> np.ndarray:
    """Some entries of the sites, side by side on a last axis.

    Args:
        sites: Values of the model's sites, with any leading axes.
        names: Some of `entry_names(result)`.
        result: Any result for this model, from which the sites' shapes are read.
    """
    entries = {entry.name: entry for entry in _latent_entries(result)}
    for name in names:
        if name not in entries:
            raise ValueError(f"names holds {name!r}, which is no entry of a latent site.")
    return np.stack([entries[name].of(sites) for name in names], axis=-1)


def pairs(results: Results, names: Sequence[str]) -> Html:
    """A corner plot for each method, in the model's units and on shared axes.

    Args:
        results: Results for one model, by method.
        names: One to four of `entry_names`.
    """
    if not 1 <= len(names) <= MAX_NAMES:
        raise ValueError(f"names must list 1 to {MAX_NAMES} entries; got {len(names)}.")

    *_, reference = results.values()
    groups = {}
    for method, result in results.items():
        chains = columns(result.samples, names, reference)
        groups[method] = method, np.concatenate(chains)
    return of_draws(groups, names)


def of_draws(groups: Groups, names: Sequence[str]) -> Html:
    """A corner plot of each group of draws, on shared axes; or past five columns, histograms.

    Args:
        groups: {title: (method, draws)}. The method sets the colour, and the draws are shaped
            (n, columns).
        names: One for each column.
    """
    pooled = np.concatenate([draws for _, draws in groups.values()])
    if len(names) > MOST_IN_A_CORNER:
        histograms = [_marginal(groups, pooled, index, name) for index, name in enumerate(names)]
        return page.row(histograms, least=140)

    shared_axes = [
        corner.Column(_shortened(name), Scale.of([pooled[:, index]]))
        for index, name in enumerate(names)
    ]
    width = 4.1 if len(names) <= MAX_NAMES else 5.0
    height = width if len(names) > 1 else 2.6

    panels = []
    for title, (method, draws) in groups.items():
        figure = Figure(figsize=(width, height))
        group = corner.Group(draws, colour(method), is_one_mode=False)
        corner.draw(figure, [group], shared_axes, INK)
        panels.append(page.show(figure, title))
    return page.row(panels)


def _marginal(groups: Groups, pooled: np.ndarray, column: int, name: str) -> Html:
    """Each group's histogram of one column, as a line."""
    low, high = limits(pooled[:, column])
    edges = np.linspace(low, high, NUM_BINS + 1)
    centres = (edges[1:] + edges[:-1]) / 2

    lines = {}
    for title, (method, draws) in groups.items():
        density, _ = np.histogram(draws[:, column], edges, density=True)
        lines[title] = method, centres, density
    return curves(lines, name, labels=(name, "density"))


def table(draws: np.ndarray, names: Sequence[str], prior_draws: np.ndarray, title: str) -> Html:
    """Each parameter's mean, standard deviation and 90% interval, and how far the data narrow it.

    Args:
        draws: Of the posterior, shaped (n, parameters).
        names: One for each parameter.
        prior_draws: Of the prior, with the same columns.
        title: The text above the table.
    """
    rows = []
    for name, posterior, prior in zip(names, draws.T, prior_draws.T, strict=True):
        row = {"parameter": name}
        row.update(zip(MOMENT_HEADER, moments(posterior), strict=True))
        row["prior's sd over this sd"] = f"{prior.std() / posterior.std():.1f}"
        rows.append(row)
    return page.table(rows, title)


def mode_shares(results: Results) -> dict[str, np.ndarray]:
    """Each method's share of draws in each mode. A draw goes with its nearest neighbour's mode.

    Args:
        results: Results for one model, by method. The last must be `infer`'s: its modes are used,
            and the neighbours are its draws.
    """
    *_, reference = results.values()
    target = reference.target
    labels = np.argmax([mode.members.ravel() for mode in reference.modes], axis=0)

    # Put all the draws in the same coordinates, and in the same symmetric copy.
    by_method = []
    with jax.enable_x64(True):
        symmetry = symmetry_of(reference)
        for result in results.values():
            points = np.concatenate(result.points_of(target))
            by_method.append(symmetry.fold(target, points))
    x = clusters.cut_at_gaps(np.concatenate(by_method), reference.description.coordinate_periods)

    assigned = _label_of_nearest(x, x[-len(labels) :], labels)
    ends = np.cumsum([len(points) for points in by_method])
    shares = {}
    for method, of_method in zip(results, np.split(assigned, ends[:-1]), strict=True):
        shares[method] = np.bincount(of_method, minlength=len(reference.modes)) / len(of_method)
    return shares


def _label_of_nearest(x: np.ndarray, labelled: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row of x, the label of the nearest labelled row.

    Distances are in deviations within a mode, and use only the coordinates in which the modes
    differ most. In many dimensions, noise in the others would decide which row is nearest.
    """
    deviations = [labelled[labels == label].std(0) for label in np.unique(labels)]
    within = np.mean(deviations, axis=0) + 1e-300
    compared = np.argsort(-labelled.std(0) / within)[:MOST_COMPARED]

    tree = KDTree((labelled / within)[:, compared])
    _, nearest = tree.query((x / within)[:, compared])
    return labels[nearest]


def modes(results: Results, title: str = "") -> Html | None:
    """A table of each mode's weight by each method, and its location. None if there is one mode.

    Args:
        results: As for `mode_shares`.
        title: The text above the table.
    """
    *other_methods, reference_method = results
    reference = results[reference_method]
    if len(reference.modes) < 2:
        return None

    header, *body = mode_table(reference.modes)
    _, _, *entry_labels = header
    shares = mode_shares(results)

    rows = []
    for index, (number, weight, *locations) in enumerate(body):
        # The last row stands for all the remaining modes.
        is_last = index == len(body) - 1
        in_row = slice(index, None if is_last else index + 1)

        row = {"mode": number}
        for method in other_methods:
            row[method] = f"{shares[method][in_row].sum():.1%}"
        row[reference_method] = weight
        for label, location in zip(entry_labels, locations, strict=True):
            row[f"{label} "] = location  # the space keeps a site called "mode" in its own column
        rows.append(row)
    return page.table(rows, title)


def costs(results: Results, title: str = "") -> Html:
    """A table of what each method delivered and what it spent, with a column for each method.

    Args:
        results: Results for one model, by method.
        title: The text above the table.
    """
    rows: dict[str, dict[str, str]] = {}
    for method, result in results.items():
        for label, value in _cost_cells(result).items():
            row = rows.setdefault(label, {"": label})
            row[method] = value
    return page.table(list(rows.values()), title)


def _cost_cells(result: Result) -> dict[str, str]:
    r_hats = np.concatenate([values.ravel() for values in result.r_hat.values()])
    largest_r_hat = np.fmax.reduce(r_hats)  # which passes over the NaN of a constant entry

    evidence = "none"
    if result.log_evidence is not None:
        evidence = f"{result.log_evidence:.3f} ± {result.log_evidence_error:.3f}"

    return {
        "checks": page.verdict(result.problems),
        "least effective draws": f"{result.min_ess:,.0f}",
        "largest R-hat": f"{largest_r_hat:.3f}",
        "log evidence": evidence,
        "gradients": f"{result.num_gradients:,}",
    }


def _latent_entries(result: Result) -> list[Entry]:
    """The entries in the order of `entry_names`, so that the first few show every site."""
    by_site = []
    for site, draws in result.samples.items():
        if site in result.description.latents:
            by_site.append([Entry(site, indices) for indices in np.ndindex(draws.shape[2:])])

    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*by_site))
    return [entry for entry in interleaved if entry is not None]


def _shortened(name: str) -> str:
    """A label that fits under one panel, and keeps the index at its end."""
    if len(name) <= MAX_LABEL:
        return name
    return f"{name[:10]}…{name[-5:]}"
