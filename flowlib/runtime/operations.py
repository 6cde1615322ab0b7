"""What a traced function consists of, and about how much arithmetic it takes.

JAX traces a function to a *jaxpr*: a list of equations, each of which applies one primitive
operation. An equation such as a loop holds further jaxprs. This module only reads them.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

# On a CPU these primitives are calls to LAPACK.
FACTORISATIONS = frozenset({
    "cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "qr",
    "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve",
})  # fmt: skip
# The operations that may run for ever or raise. The last three may hide either kind.
HAZARDS = frozenset({
    "while", "pure_callback", "custom_vjp_call", "linear_solve", "call_hi_primitive"
})  # fmt: skip
VIEWS = frozenset({"broadcast_in_dim", "iota", "reshape", "squeeze", "convert_element_type"})
SLICES = frozenset({"dynamic_slice", "slice", "gather"})

# Costs are in multiplications on a CPU.
LEAST_COST = 200.0  # what a sampler spends around even the cheapest density
ASSUMED_ITERATIONS = 50  # of a while loop, whose length is not known until it runs
SLOW_OPERATIONS = dict.fromkeys(("exp", "log", "log1p", "logistic", "tanh", "expm1"), 8)
SLOW_OPERATIONS |= dict.fromkeys(("sin", "cos", "pow", "atan2", "erf", "erfc", "lgamma"), 30)


def inner(equation: JaxprEqn) -> list[Jaxpr | ClosedJaxpr]:
    """The functions that an equation calls, such as the body of a loop."""
    return [value for value in jax.tree.leaves(equation.params) if hasattr(value, "eqns")]


def equations(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Every equation, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for called in inner(equation):
            yield from equations(called)


def primitives(jaxpr: Jaxpr | ClosedJaxpr) -> set[str]:
    """The names of all the operations in a function."""
    return {equation.primitive.name for equation in equations(jaxpr)}


def variables(atoms: Iterable[Var | Literal]) -> set[Var]:
    """Those of an equation's inputs or outputs that are not literal numbers."""
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def factorises_a_batch(jaxpr: Jaxpr | ClosedJaxpr) -> bool:
    """Whether several matrices go to LAPACK at once, which can deadlock: see `batching.vmap`."""
    return any(
        math.prod(_shape(operand)[:-2]) > 1
        for equation in equations(jaxpr)
        if equation.primitive.name in FACTORISATIONS
        for operand in equation.invars
    )


def size(equation: JaxprEqn) -> float:
    """About how many numbers an equation handles, if it calls no other function."""
    name = equation.primitive.name
    inputs = [math.prod(_shape(atom)) for atom in equation.invars]
    outputs = [math.prod(_shape(atom)) for atom in equation.outvars]
    if name in VIEWS:
        return 0
    if name in SLICES:
        return outputs[0]
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        return max(inputs[1:])
    if name == "dot_general":
        (summed_axes, _), _ = equation.params["dimension_numbers"]
        return outputs[0] * math.prod(_shape(equation.invars[0])[axis] for axis in summed_axes)
    if name in FACTORISATIONS:
        return max(inputs) * _shape(equation.invars[0])[-1] / 3
    return max(inputs + outputs, default=0)


def cost(log_density: Callable[[Array], Array], dim: int) -> float:
    """About how many multiplications a density takes at one point.

    Budgets are set by this and not by a clock, so that results repeat. Work on the data alone is
    left out, since a sampler does it only once if there is much of it.
    """
    point = jax.ShapeDtypeStruct((dim,), jax.dtypes.canonicalize_dtype(float))
    traced = jax.make_jaxpr(lambda x: log_density(x))(point)
    return LEAST_COST + _multiplications(_depending_on_point(traced))


def cost_on_data(log_density: ClosedJaxpr) -> float:
    """The multiplications that do not depend on the point, which is the last argument."""
    return _multiplications(log_density.eqns) - _multiplications(_depending_on_point(log_density))


def _depending_on_point(traced: ClosedJaxpr) -> Iterator[JaxprEqn]:
    reached = {traced.jaxpr.invars[-1]}
    for equation in traced.eqns:
        if variables(equation.invars) & reached:
            reached.update(equation.outvars)
            yield equation


def _multiplications(steps: Iterable[JaxprEqn]) -> float:
    total = 0.0
    for equation in steps:
        name = equation.primitive.name
        if called := inner(equation):
            iterations = ASSUMED_ITERATIONS if name == "while" else equation.params.get("length", 1)
            total += iterations * sum(_multiplications(body.eqns) for body in called)
        else:
            total += SLOW_OPERATIONS.get(name, 1) * size(equation)
    return total


def _shape(atom: Var | Literal) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())
