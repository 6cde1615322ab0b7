"""Predictive draws, from the posterior or from the prior, and the checks that they are right.

A forward run draws each site from its own distribution, given the sites before it. That is the
right answer only if no other term of the model has a say in those draws. Where one has, or where
fitted draws would be taken for those of other rows, the prediction is refused.
"""

from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np
from jax import Array

from flowlib.models import codes, forward, groups, guards, mistakes, sequential, sites
from flowlib.models.arguments import Arguments
from flowlib.models.charts import Pinned
from flowlib.models.errors import ModelError
from flowlib.models.forward import Plan
from flowlib.models.model import Model
from flowlib.models.posterior import Posterior
from flowlib.models.program import Program
from flowlib.models.sites import Site
from flowlib.runtime import checks

Draws = dict[str, np.ndarray]  # by site, with one row for each draw
Row = tuple[Array, dict[str, Array]]  # a seed, and one draw of the fitted sites

CHECKED_ROWS = 4  # draws on which indices are checked
RETURNED = "latent", "discrete", "observed", "deterministic"


def with_arguments(
    fitted: Model, args: Sequence[object], kwargs: Mapping[str, object] | None
) -> Model:
    """The model on new arguments. With keywords alone, the others stay as they were fitted."""
    given = Arguments.of(args, kwargs)
    if not given.args and not given.kwargs:
        return fitted
    if not given.args:
        before = fitted.given.named(fitted.function)
        given = Arguments(before.args, before.kwargs | given.kwargs)
    return Model(fitted.function, given, predicting=True)


def from_posterior(
    rng: np.random.Generator, posterior: Posterior, model: Model, draws: Draws
) -> Draws:
    """For each row of the posterior's draws, every site of `model` that they do not fix."""
    fitted = posterior.model
    kept = _kept(fitted, model)
    values = {site.name: draws[site.name] for site in kept}
    incomplete = {site.name for site in kept if site.shape != model.layout[site.name].shape}
    if model is not fitted:
        # New arguments may uncover entries that a mask hid from the fit. Their draws mean nothing.
        for name, entries in _never_fitted(posterior).items():
            if name in values:
                values[name] = np.where(entries, np.nan, values[name])
                incomplete.add(name)
    _check_drawable([model.layout[name] for name in incomplete])

    fixed = {site.name for site in kept if site.role == "latent"} - incomplete
    wanted = [site.name for site in model.layout.having(*RETURNED) if site.name not in fixed]
    count = len(next(iter(draws.values())))
    checks.output(count, _width(model, wanted), "Predict for fewer rows at a time.")
    plan = Plan(wanted, incomplete, keeps_data=True)
    if model is not fitted:
        latents = fitted.layout.having("latent", "discrete")
        few = {site.name: draws[site.name][:CHECKED_ROWS] for site in latents}
        groups.check(fitted, model, few)
        _check_priors(
            fitted, model, plan, [site for site in kept if site.name in fixed], values, few
        )
    return _simulate(rng, model, plan, values, count, fitted)


def from_prior(rng: np.random.Generator, model: Model, num_samples: int) -> Draws:
    """Draws of every site, with the observed ones drawn as if they had no data."""
    _check_drawable(model.layout.having("latent", "discrete"))
    wanted = [site.name for site in model.layout.having(*RETURNED)]
    count = checks.draws("num_samples", num_samples, _width(model, wanted))
    return _simulate(rng, model, Plan(wanted, (), keeps_data=False), {}, count, None)


def _simulate(
    rng: np.random.Generator,
    model: Model,
    plan: Plan,
    values: Draws,
    count: int,
    fitted: Model | None,
) -> Draws:
    rows = checks.seeds(rng, count), values
    few = jax.tree.map(lambda array: array[:CHECKED_ROWS], rows)

    def summaries(other: Model) -> Draws:
        return sequential.map_rows(_both_summaries, forward.trace(other, plan, values), few)[0]

    with model.precision():
        program = forward.trace(model, plan, values)
        if program.code.primitives & mistakes.INDEXING:
            plain, changed = sequential.map_rows(_both_summaries, program, few)
            mistakes.check_indices(plain, changed)
            codes.check(model, plain, summaries, fitted)
        found = sequential.map_rows(_draws, program, rows, width=_width(model, plan.wanted))

        unknown = {site.name for site in model.layout.having("latent", "discrete")} - values.keys()
        draws_afresh = unknown or plan.incomplete or not plan.keeps_data
        if draws_afresh and (constraints := _constraints(model, fitted, found["data"])):
            first = sequential.map_rows(_terms, program, rows)
            second = sequential.map_rows(_terms, program, (checks.seeds(rng, count), values))
            for name in constraints:
                if not np.array_equal(first[name], second[name], equal_nan=True):
                    raise _tied(name, from_prior=fitted is None)
    return {name: found["sites"][name] for name in plan.wanted}


def _width(model: Model, names: Collection[str]) -> int:
    chosen = set(names)
    return sum(site.size for site in model.layout.sites if site.name in chosen)


def _constraints(model: Model, fitted: Model | None, sizes: Draws) -> list[str]:
    """The sites that add a term to the density, and are no measurement that could be replicated.

    They are factors, sites that "observe" a function of latents, and sites that observe zeros of
    the model's own making, as in a soft sum-to-zero constraint. `sizes` holds the sum of squares
    of each observed site's data, in each draw.
    """
    found = [site.name for site in model.layout.having("factor")]
    found += [name for name, size in sizes.items() if (size != size[0]).any()]
    zeros = [name for name, size in sizes.items() if not size.any()]
    if zeros:  # which are data if the fit had other numbers there, or was given these zeros
        first = fitted or model
        data = first.observations()
        given = _sizes_of_zeros(first.given)
        found += [n for n in zeros if n in data and not data[n].any() and data[n].size not in given]
    return found


def _sizes_of_zeros(arguments: Arguments) -> set[int]:
    """The size of each array, column or float among the arguments that holds only zeros."""
    # A whole table counts as well as its columns. A plain integer is a size or a switch.
    given = [*arguments.values().values(), *arguments.columns().values()]
    values = [value for value in given if not isinstance(value, int)]
    arrays = [array for array in map(np.asarray, values) if array.dtype.kind in "biuf"]
    return {array.size for array in arrays if not np.nan_to_num(array).any()}


def _tied(name: str, *, from_prior: bool) -> ModelError:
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


def _check_priors(
    fitted: Model, model: Model, plan: Plan, fixed: Sequence[Site], values: Draws, few: Draws
) -> None:
    """Refuse to keep a latent whose entries follow, one for one, from an input that has changed.

    A state that is driven by an input is such a latent, and so is a group's effect given its
    covariate. Its draws would ignore the new input. `few` holds the first draws of every latent.
    """
    changed = {
        site.name: names[0]
        for site in fixed
        if site.size > 1 and (names := _replaced(fitted, model, rows=site.shape[0]))
    }
    if not changed:
        return
    kept = {name: own[:CHECKED_ROWS] for name, own in values.items()}
    rows = checks.seeds(np.random.default_rng(0), len(next(iter(few.values())))), kept
    with model.precision():
        program = forward.trace(model, plan._replace(compared=changed), kept)
        now = sequential.map_rows(_terms, program, rows)
    before = fitted.evaluate("terms", few)
    for name, argument in changed.items():
        if not np.allclose(now[name], before[name], rtol=1e-5):
            raise ModelError(
                f"The prior of site {name!r} depends on {argument}, which has changed, but its "
                f"draws belong to the fitted {argument}. Put the new rows after the fitted ones, "
                "or write the site as a function of that input and of noise that has a fixed prior."
            )


def _never_fitted(posterior: Posterior) -> dict[str, np.ndarray]:
    """For each masked latent, the entries that nothing depended on."""
    imputed = posterior.layout.imputed_latents()
    return {
        name: chart.entries
        for name, chart in posterior.charts.items()
        if isinstance(chart, Pinned)
        and name not in imputed
        and chart.entries.shape == posterior.layout[name].shape
    }


def _kept(fitted: Model, model: Model) -> list[Site]:
    """The fitted latents, discrete or not, whose draws carry over to this model."""
    same_rows = model is fitted or not _replaced(fitted, model)
    now = {site.name: site for site in model.layout.having("latent", "discrete")}
    row_plates = [set(site.plates) - {None} for site in fitted.layout.having("observed")]
    imputed = fitted.layout.imputed_latents()
    kept = []
    for site in fitted.layout.having("latent", "discrete"):
        plates = set(site.plates) - {None}
        one_for_each_row = bool(site.scan or (plates and plates in row_plates))
        is_label = site.role == "discrete" and one_for_each_row
        if site.name not in now:
            continue
        has_other_rows = not same_rows or now[site.name].size < site.size
        if has_other_rows and (is_label or site.name in imputed):
            continue
        if (shape := now[site.name].shape) != site.shape:
            _check_growth(site, now[site.name])
            # Without a plate or a scan to say so, a site is taken to have an entry for each row of
            # any measurements that have grown just as it has.
            rows_now = None if one_for_each_row else shape[0]
            if shape[0] > site.shape[0] and _replaced(fitted, model, site.shape[0], rows_now):
                raise ValueError(
                    f"Site {site.name!r} has one entry for each fitted row, but the new arguments "
                    "do not begin with those rows. Put the new rows after the fitted ones."
                )
        kept.append(site)
    return kept


def _replaced(
    fitted: Model, model: Model, rows: int | None = None, rows_now: int | None = None
) -> list[str]:
    """The names of the arrays among the new arguments that do not begin with the fitted ones.

    With `rows`, only the arrays that had so many rows are compared. With `rows_now` too, only
    those of them that hold floats, and now have so many.
    """
    before, after = (own.given.named(own.function).values() for own in (fitted, model))
    found = []
    for path in (path for path in before if path in after):
        if not np.ndim(before[path]) or after[path] is None:
            continue
        old, new = np.asarray(before[path]), np.asarray(after[path])
        is_float = old.dtype.kind == "f"
        if rows not in (None, len(old)):
            continue
        if rows_now is not None and not (is_float and new.shape[:1] == (rows_now,)):
            continue
        start = new[tuple(map(slice, old.shape))] if new.ndim == old.ndim else None
        if start is None or not np.array_equal(old, start, equal_nan=is_float):
            found.append(".".join(map(str, path)))
    return found


def _check_growth(fitted: Site, now: Site) -> None:
    comparable = len(now.shape) == len(fitted.shape)
    if not comparable or np.less(now.shape, fitted.shape).any() or fitted.scan < 0:
        raise ValueError(
            f"With these arguments site {fitted.name!r} has shape {now.shape}, but its draws have "
            f"shape {fitted.shape}. Keep its plate's size, or add entries at the end."
        )


# Each of these is the key of a compilation, and computes only the results that it names.
def _draws(program: Program, row: Row) -> dict[str, dict[str, Array]]:
    return guards.contained(lambda *row: program(("sites", "data"), *row))(*row)


def _terms(program: Program, row: Row) -> dict[str, Array]:
    return guards.contained(lambda *row: program("terms", *row))(*row)


def _both_summaries(program: Program, row: Row) -> tuple[dict[str, Array], dict[str, Array]]:
    plain = guards.contained(lambda *row: program("summaries", *row))
    return plain(*row), mistakes.with_stray_reads_changed(plain)(*row)
