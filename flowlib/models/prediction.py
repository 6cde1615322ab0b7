"""Predictive draws, from the posterior or from the prior, and the checks that they are right.

A forward run draws each site from its distribution, given the sites before it. That is the right
answer only if no other term of the model depends on those draws. Where one does, or where fitted
draws would be taken for those of other rows, the prediction is refused.

Throughout, `fitted` is the model on the arguments that it was fitted to, and `model` is the same
function on the arguments to predict for. They are one object if there are no new arguments.
"""

from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np
from jax import Array

from flowlib.models import codes, forward, groups, guards, mistakes, row_loop, sites
from flowlib.models.arguments import Arguments, dotted
from flowlib.models.errors import ModelError
from flowlib.models.forward import Plan
from flowlib.models.model import Model
from flowlib.models.posterior import Posterior
from flowlib.models.program import Program
from flowlib.models.reparams import Pinned
from flowlib.models.sites import Layout, Role, Site
from flowlib.runtime import checks

Draws = dict[str, np.ndarray]
"""By site, with one row for each draw."""

Row = tuple[Array, dict[str, Array]]
"""A seed, and one draw of the fitted sites."""

CHECKED_DRAWS = 4  # on which indices, groups and priors are checked
RETURNED: tuple[Role, ...] = ("latent", "discrete", "observed", "deterministic")


def with_arguments(
    fitted: Model, args: Sequence[object], kwargs: Mapping[str, object] | None
) -> Model:
    """The model on new arguments. With keywords alone, the others stay as they were fitted."""
    given = Arguments.of(args, kwargs)
    if not given.args and not given.kwargs:
        return fitted
    if not given.args:
        before = fitted.named_arguments()
        given = Arguments(before.args, before.kwargs | given.kwargs)
    return Model(fitted.function, given, predicting=True)


def from_posterior(
    rng: np.random.Generator, posterior: Posterior, model: Model, draws: Draws
) -> Draws:
    """For each of the posterior's draws, every site of `model` that the draw does not fix."""
    fitted = posterior.model
    has_new_arguments = model is not fitted
    kept = _kept(fitted, model)
    values = {site.name: draws[site.name] for site in kept}

    # A site that has grown, as by a new group, keeps its fitted entries and draws the others.
    incomplete = {site.name for site in kept if site.shape != model.layout[site.name].shape}
    if has_new_arguments:
        # They may uncover entries that a mask hid from the fit, whose draws mean nothing.
        for name, entries in _never_fitted(posterior).items():
            if name in values:
                values[name] = np.where(entries, np.nan, values[name])
                incomplete.add(name)
    _check_drawable([model.layout[name] for name in incomplete])

    fixed = [site for site in kept if site.role == "latent" and site.name not in incomplete]
    fixed_names = {site.name for site in fixed}
    wanted = [name for name in model.layout.names(*RETURNED) if name not in fixed_names]
    num_draws = len(next(iter(draws.values())))
    checks.output(num_draws, _width(model, wanted), "Predict for fewer rows at a time.")

    plan = Plan(wanted, incomplete, keeps_data=True)
    if has_new_arguments:
        latents = fitted.layout.names("latent", "discrete")
        first_draws = {name: draws[name][:CHECKED_DRAWS] for name in latents}
        groups.check(fitted, model, first_draws)
        _check_priors(fitted, model, plan, fixed, values, first_draws)
    return _simulate(rng, model, plan, values, num_draws, fitted)


def from_prior(rng: np.random.Generator, model: Model, num_samples: int) -> Draws:
    """Draws of every site, with the observed ones drawn as if they had no data."""
    _check_drawable(model.layout.having("latent", "discrete"))
    wanted = model.layout.names(*RETURNED)
    num_draws = checks.draws("num_samples", num_samples, _width(model, wanted))
    plan = Plan(wanted, incomplete=(), keeps_data=False)
    return _simulate(rng, model, plan, {}, num_draws, fitted=None)


def _simulate(
    rng: np.random.Generator,
    model: Model,
    plan: Plan,
    values: Draws,
    num_draws: int,
    fitted: Model | None,
) -> Draws:
    """Run the model forward once for each row of `values`, and check that this was valid."""
    rows = checks.seeds(rng, num_draws), values
    first_rows = jax.tree.map(lambda array: array[:CHECKED_DRAWS], rows)

    def summaries_of(other: Model) -> Draws:
        program = forward.trace(other, plan, values)
        plain, _ = row_loop.map_rows(_both_summaries, program, first_rows)
        return plain

    with model.precision():
        program = forward.trace(model, plan, values)
        if program.code.primitives & mistakes.INDEXING:
            plain, changed = row_loop.map_rows(_both_summaries, program, first_rows)
            mistakes.check_indices(plain, changed)
            codes.check(model, plain, summaries_of, fitted)

        found = row_loop.map_rows(_draws, program, rows, width=_width(model, plan.wanted))

        # A penalty that depends on a fresh draw belongs to that draw's distribution, and a forward
        # run ignores it. It depends on one if it changes with the seeds.
        unfitted = set(model.layout.names("latent", "discrete")) - values.keys()
        has_fresh_draws = unfitted or plan.incomplete or not plan.keeps_data
        penalties = _penalties(model, fitted, found["data"]) if has_fresh_draws else []
        if penalties:
            reseeded = checks.seeds(rng, num_draws), values
            terms = row_loop.map_rows(_terms, program, rows)
            reseeded_terms = row_loop.map_rows(_terms, program, reseeded)
            for name in penalties:
                if not np.array_equal(terms[name], reseeded_terms[name], equal_nan=True):
                    raise _ignored_penalty(name, from_prior=fitted is None)

    return {name: found["sites"][name] for name in plan.wanted}


def _width(model: Model, names: Collection[str]) -> int:
    """How many numbers one draw of these sites holds."""
    chosen = set(names)
    return sum(site.size for site in model.layout.sites if site.name in chosen)


# Terms that a forward run would ignore.


def _penalties(model: Model, fitted: Model | None, sums_of_squares: Draws) -> list[str]:
    """The sites that add a term to the density, and are no measurement that could be replicated.

    They are factors, sites that "observe" a function of latents, and sites that observe zeros which
    the model itself made, as in a soft sum-to-zero constraint.

    Args:
        model: The model that was run forward.
        fitted: The model as fitted, or None for draws of the prior.
        sums_of_squares: Of each observed site's data, in each draw.
    """
    penalties = model.layout.names("factor")
    penalties += [name for name, sums in sums_of_squares.items() if (sums != sums[0]).any()]

    observing_zeros = [name for name, sums in sums_of_squares.items() if not sums.any()]
    if not observing_zeros:
        return penalties

    # Zeros are data if the fit had other numbers there, or if they were among its arguments.
    original = fitted or model
    data = original.observations()
    given_sizes = _sizes_of_zeros(original.given)
    for name in observing_zeros:
        if name in data and not data[name].any() and data[name].size not in given_sizes:
            penalties.append(name)
    return penalties


def _sizes_of_zeros(arguments: Arguments) -> set[int]:
    """The size of each array, column or float among the arguments that holds only zeros."""
    sizes = set()
    # A whole table counts as well as its columns.
    for value in [*arguments.values().values(), *arguments.columns().values()]:
        if isinstance(value, int):  # a size or a switch, and not data
            continue
        array = np.asarray(value)
        if array.dtype.kind in "biuf" and not np.nan_to_num(array).any():
            sizes.add(array.size)
    return sizes


def _ignored_penalty(name: str, *, from_prior: bool) -> ModelError:
    drawn = "the model's other sites" if from_prior else "entries that were not fitted"
    remedy = "" if from_prior else ", or fit the longer form with its new rows masked"
    return ModelError(
        f"Site {name!r} adds a term to the density that depends on {drawn}, and drawing those from "
        f"their own distributions would ignore it. If it is part of the prior, write that prior "
        f"as a distribution, such as GaussianRandomWalk or a scan{remedy}. If it is a likelihood, "
        "write it with obs= and pass its data as an argument, or leave it out when predicting."
    )


def _check_drawable(latents: Sequence[Site]) -> None:
    for site in latents:
        if site.reweighted:
            raise ModelError(
                f"Site {site.name!r} has to be drawn, but its density is scaled or masked out, so "
                "its distribution's own draws would be wrong. Give it a plain prior; or, if it is "
                "data, pass the data."
            )
        # Of a site in a scan only the steps stacked together have been seen, and many such stacks
        # cannot be drawn from although each step can. A step that cannot fails when it is run.
        if site.prior in ("normalised", "other") and not site.scan:
            raise sites.no_sampler(site.name)


# Which fitted draws carry over to new arguments.


def _kept(fitted: Model, model: Model) -> list[Site]:
    """The fitted latents, discrete or not, whose draws carry over to this model."""
    starts_with_fitted_rows = model is fitted or not _replaced(fitted, model)
    new_sites = {site.name: site for site in model.layout.having("latent", "discrete")}
    imputed = fitted.layout.imputed_latents()

    kept = []
    for site in fitted.layout.having("latent", "discrete"):
        if site.name not in new_sites:
            continue
        new_site = new_sites[site.name]

        # A row's label or imputed value says nothing of another row, so there it is drawn afresh.
        is_row_label = site.role == "discrete" and _has_an_entry_per_row(fitted.layout, site)
        has_other_rows = not starts_with_fitted_rows or new_site.size < site.size
        if has_other_rows and (is_row_label or site.name in imputed):
            continue

        if new_site.shape != site.shape:
            _check_growth(fitted, model, site, new_site)
        kept.append(site)
    return kept


def _has_an_entry_per_row(layout: Layout, site: Site) -> bool:
    """Whether a site is in a scan, or in just the same plates as some observed site."""
    if site.scan:
        return True
    plates = _plate_names(site)
    return bool(plates) and plates in map(_plate_names, layout.having("observed"))


def _plate_names(site: Site) -> set[str]:
    return {name for name in site.plates if name is not None}


def _check_growth(fitted: Model, model: Model, site: Site, new_site: Site) -> None:
    """Refuse a site's new shape, unless its new entries come after the fitted ones."""
    has_grown = (
        len(new_site.shape) == len(site.shape)
        and np.greater_equal(new_site.shape, site.shape).all()
    )
    if not has_grown or site.scan < 0:  # a reversed scan would start from the new entries
        raise ValueError(
            f"With these arguments site {site.name!r} has shape {new_site.shape}, but its draws "
            f"have shape {site.shape}. Keep its plate's size, or add entries at the end."
        )

    old_length, new_length = site.shape[0], new_site.shape[0]
    if new_length == old_length:
        return
    if _has_an_entry_per_row(fitted.layout, site):
        replaced = _replaced(fitted, model, old_length)
    else:
        # Without a plate or a scan to say so, a site is taken to have an entry for each row of any
        # measurements that have grown just as it has.
        replaced = _replaced(fitted, model, old_length, new_length)
    if replaced:
        raise ValueError(
            f"Site {site.name!r} has one entry for each fitted row, but the new arguments do not "
            "begin with those rows. Put the new rows after the fitted ones."
        )


def _replaced(
    fitted: Model, model: Model, old_length: int | None = None, new_length: int | None = None
) -> list[str]:
    """The names of the arrays among the new arguments that do not begin with the fitted ones.

    Args:
        fitted: The model as fitted.
        model: The model on new arguments.
        old_length: If given, only the arrays that had so many rows are compared.
        new_length: If given, only the arrays of floats that now have so many rows are compared.
    """
    before = fitted.named_arguments().values()
    after = model.named_arguments().values()

    replaced = []
    for path in before:
        if after.get(path) is None or not np.ndim(before[path]):
            continue
        old, new = np.asarray(before[path]), np.asarray(after[path])
        if old_length is not None and len(old) != old_length:
            continue
        if new_length is not None and (old.dtype.kind != "f" or new.shape[:1] != (new_length,)):
            continue
        if not _begins_with(new, old):
            replaced.append(dotted(path))
    return replaced


def _begins_with(array: np.ndarray, start: np.ndarray) -> bool:
    if array.ndim != start.ndim:
        return False
    leading = array[tuple(map(slice, start.shape))]
    return np.array_equal(start, leading, equal_nan=start.dtype.kind == "f")


def _never_fitted(posterior: Posterior) -> dict[str, np.ndarray]:
    """For each masked latent, the entries that nothing depended on."""
    imputed = posterior.layout.imputed_latents()
    return {
        name: reparam.entries
        for name, reparam in posterior.reparams.items()
        if isinstance(reparam, Pinned)
        and name not in imputed
        and reparam.entries.shape == posterior.layout[name].shape
    }


def _check_priors(
    fitted: Model,
    model: Model,
    plan: Plan,
    fixed: Sequence[Site],
    values: Draws,
    first_draws: Draws,
) -> None:
    """Refuse to keep a latent whose entries follow, one for one, from an input that has changed.

    A state that is driven by an input is such a latent, and so is a group's effect given its
    covariate. Its draws would ignore the new input.

    Args:
        fitted: The model as fitted.
        model: The model on new arguments.
        plan: The plan of the prediction.
        fixed: The latents that keep all of their fitted entries.
        values: The draws of the latents that carry over.
        first_draws: The first few draws of every fitted latent.
    """
    # An argument is suspected if it has changed, and had one row for each entry of a site.
    suspects = {}
    for site in fixed:
        if site.size <= 1:
            continue
        if replaced := _replaced(fitted, model, old_length=site.shape[0]):
            suspects[site.name] = replaced[0]
    if not suspects:
        return

    first_values = {name: rows[:CHECKED_DRAWS] for name, rows in values.items()}
    num_draws = len(next(iter(first_draws.values())))
    seeds = checks.seeds(np.random.default_rng(0), num_draws)
    with model.precision():
        program = forward.trace(model, plan._replace(compared=suspects), first_values)
        new_terms = row_loop.map_rows(_terms, program, (seeds, first_values))
    old_terms = fitted.evaluate("terms", first_draws)

    for name, argument in suspects.items():
        if not np.allclose(new_terms[name], old_terms[name], rtol=1e-5):
            raise ModelError(
                f"The prior of site {name!r} depends on {argument}, which has changed, but its "
                f"draws belong to the fitted {argument}. Put the new rows after the fitted ones, "
                "or write the site as a function of that input and of noise that has a fixed prior."
            )


# Each of these is the key of a compilation, and computes only the results that it names.


def _draws(program: Program, row: Row) -> dict[str, dict[str, Array]]:
    return guards.with_guards(lambda *row: program(("sites", "data"), *row))(*row)


def _terms(program: Program, row: Row) -> dict[str, Array]:
    return guards.with_guards(lambda *row: program("terms", *row))(*row)


def _both_summaries(program: Program, row: Row) -> tuple[dict[str, Array], dict[str, Array]]:
    """The summaries as they are, and with reads that are out of range changed."""
    plain = guards.with_guards(lambda *row: program("summaries", *row))
    changed = mistakes.with_out_of_range_reads_changed(plain)
    return plain(*row), changed(*row)
