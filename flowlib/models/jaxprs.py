"""Running a traced function again, with some operations replaced.

`flowlib.runtime.operations` says what a jaxpr is. This module is a small interpreter of them, like
the one in JAX's tutorial "Writing custom Jaxpr interpreters". It lets flowlib change how a user's
model runs, however deep in other libraries the operation in question lies.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from flowlib.runtime.operations import inner, primitives, variables

Input = TypeVar("Input")
Output = TypeVar("Output")

Atom: TypeAlias = Var | Literal
"""An input or an output of an equation."""
Rule: TypeAlias = Callable[..., Sequence[Array]]
"""`rule(equation, *inputs)` gives the outputs of an equation, in the place of running it."""
Rules: TypeAlias = Mapping[str, Rule]
"""Rules by the names of the primitives that they replace."""

# The primitives whose value is just that of the function that they call.
CALLS = frozenset({
    "jit", "pjit", "closed_call", "core_call", "checkpoint", "remat2", "custom_jvp_call",
    "custom_vjp_call", "custom_vmap_call", "eval_jaxpr",
})  # fmt: skip


def references(equation: JaxprEqn) -> set[Var]:
    """The mutable arrays, made by `jax.new_ref`, that an equation makes, reads or writes."""
    own = variables([*equation.invars, *equation.outvars])
    return {variable for variable in own if isinstance(variable.aval, jax.ref.AbstractRef)}


def changed_by(equation: JaxprEqn) -> set[Var]:
    """The variables whose values an equation may set."""
    return {*equation.outvars, *references(equation)}


def needed(jaxpr: Jaxpr, outputs: Sequence[Atom]) -> tuple[list[JaxprEqn], set[Var]]:
    """The equations that lead to these outputs, in order, and the variables that they read."""
    equations = []
    live = variables(outputs)
    for equation in reversed(jaxpr.eqns):
        if live & changed_by(equation):
            equations.append(equation)
            live |= variables(equation.invars)
    return equations[::-1], live


def evaluate(
    equations: Sequence[JaxprEqn], known: Mapping[Var, Array], outputs: Sequence[Atom], rules: Rules
) -> list[Array]:
    """Run equations, given the values of some variables, and return the values of `outputs`.

    A call that holds an operation with a rule is inlined, which drops any custom derivative that it
    has. So apply rules to a function after differentiating it.
    """
    values = dict(known)

    def read(atom: Atom) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in equations:
        name = equation.primitive.name
        inputs = [read(atom) for atom in equation.invars]
        if name in rules:
            results = rules[name](equation, *inputs)
        elif rules and any(primitives(called) & rules.keys() for called in inner(equation)):
            results = _apply_inside(equation, inputs, rules)
        else:
            results = apply(equation, *inputs)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in outputs]


def call(traced: Jaxpr | ClosedJaxpr, inputs: Sequence[Array], rules: Rules) -> list[Array]:
    """Run a whole traced function."""
    jaxpr = traced.jaxpr if isinstance(traced, ClosedJaxpr) else traced
    constants = getattr(traced, "consts", ())
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
    return evaluate(jaxpr.eqns, known, jaxpr.outvars, rules)


def apply(equation: JaxprEqn, *inputs: Array, **changes: object) -> list[Array]:
    """Run one equation as it is, or with some of its parameters changed."""
    parameters = equation.primitive.get_bind_params(equation.params | changes)
    with equation.ctx.manager:
        results = equation.primitive.bind(*inputs, **parameters)
    return list(results) if equation.primitive.multiple_results else [results]


def array_types(atoms: Sequence[Any]) -> list[ShapedArray]:
    """The shape and dtype of each of an equation's inputs or outputs. JAX calls these *avals*."""
    return [atom.aval for atom in atoms]


def rewritten(function: Callable[..., Output], rules: Rules) -> Callable[..., Output]:
    """`function`, with each operation that has a rule replaced by that rule."""

    def run(*args: object) -> Output:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = call(traced, jax.tree.leaves(args), rules)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def hoisted(
    function: Callable[[Input], Output], example: object, rules: Rules | None = None
) -> Callable[[Input], Output]:
    """`function` of one argument, with all that does not depend on the argument computed now.

    Data are arguments of compiled code here, so that new data need no compilation. XLA would then
    repeat their transformations, such as the log-factorials of counts, in every iteration of a
    loop. Calling this before the loop takes them out of it.

    Args:
        function: What the loop will call.
        example: A value with the shapes and dtypes of its argument.
        rules: Applied to the part that is computed now, and to no other.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(example)
    jaxpr = traced.jaxpr
    equations, _ = needed(jaxpr, jaxpr.outvars)

    known = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    depends_on_argument = set(jaxpr.invars)
    deferred = []
    for equation in equations:
        # A mutable array must be made afresh for each call.
        if variables(equation.invars) & depends_on_argument or references(equation):
            depends_on_argument.update(equation.outvars)
            deferred.append(equation)
            continue

        inputs = {variable: known[variable] for variable in variables(equation.invars)}
        results = evaluate([equation], inputs, equation.outvars, rules or {})
        known.update(zip(equation.outvars, results, strict=True))
        # These cost nothing where they are used, but a stored copy would be read from memory.
        if equation.primitive.name in ("broadcast_in_dim", "iota"):
            deferred.append(equation)

    @jax.jit  # so that it is traced once, however often it is called
    def run(x: Input) -> Output:
        given = dict(zip(jaxpr.invars, jax.tree.leaves(x), strict=True))
        results = evaluate(deferred, known | given, jaxpr.outvars, {})
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


class Loop(NamedTuple):
    """A while loop, as the three arguments of `lax.while_loop`."""

    condition: Callable[[list[Array]], Array]
    """Whether to go on from a state."""
    body: Callable[[list[Array]], list[Array]]
    """The next state."""
    start: list[Array]
    """The first state."""


def loop_parts(equation: JaxprEqn, inputs: Sequence[Array], rules: Rules) -> Loop:
    """The parts of a "while" equation, with the rules applied inside them.

    Under `vmap` a loop has one condition for each row, which `lax.while_loop` itself would refuse.
    Such a loop runs until every row has finished, and the rows that finish early keep their state.
    """
    params = equation.params
    condition_constants, body_constants, start = _split(
        inputs, params["cond_nconsts"], params["body_nconsts"]
    )
    is_batched = params["cond_jaxpr"].out_avals[0].ndim > 0

    def unfinished(state: list[Array]) -> Array:
        return call(params["cond_jaxpr"], [*condition_constants, *state], rules)[0]

    def body(state: list[Array]) -> list[Array]:
        updated = call(params["body_jaxpr"], [*body_constants, *state], rules)
        if not is_batched:
            return updated
        rows = unfinished(state)
        return [
            jnp.where(jnp.expand_dims(rows, range(rows.ndim, new.ndim)), new, old)
            for new, old in zip(updated, state, strict=True)
        ]

    return Loop(lambda state: jnp.any(unfinished(state)), body, start)


def _apply_inside(equation: JaxprEqn, inputs: list[Array], rules: Rules) -> Sequence[Array]:
    """Run an equation that calls other functions, with the rules applied inside them."""
    name = equation.primitive.name
    params = equation.params

    if name in CALLS:
        called = params.get("call_jaxpr") or params.get("jaxpr") or params["call"]
        return call(called, inputs, rules)

    if name == "while":
        return jax.lax.while_loop(*loop_parts(equation, inputs, rules))

    if name == "cond":
        index, *operands = inputs
        branches = [functools.partial(call, branch, rules=rules) for branch in params["branches"]]
        return jax.lax.switch(index, branches, operands)

    if name == "scan":
        return _scan(equation, inputs, rules)

    if name == "custom_linear_solve":
        return _linear_solve(equation, inputs, rules)

    return apply(equation, *inputs)


def _linear_solve(equation: JaxprEqn, inputs: list[Array], rules: Rules) -> list[Array]:
    """The solution x of A x = b, as from `jnp.linalg.solve`.

    The equation holds four functions: the products with A and Aᵀ, and the solvers for each. Its
    inputs are the constants of each in turn, and then b. The solver alone would give the value, but
    the derivative in A comes from the product, so the solve is put together again.
    """
    lengths = equation.params["const_lengths"]
    functions = equation.params["jaxprs"]
    product_constants, _, rest = _split(inputs, lengths.matvec, lengths.vecmat)
    solve_constants, transposed_constants, b = _split(rest, lengths.solve, lengths.transpose_solve)

    def product(x: list[Array]) -> list[Array]:
        return call(functions.matvec, [*product_constants, *x], rules)

    def solver(function: ClosedJaxpr, constants: list[Array]) -> Callable[..., object]:
        def solve(_: object, b: list[Array]) -> tuple[list[Array], list[Array]]:
            results = call(function, [*constants, *b], rules)
            return results[: len(b)], results[len(b) :]

        return solve

    solve = solver(functions.solve, solve_constants)
    transposed_solve = None
    if functions.transpose_solve is not None:
        transposed_solve = solver(functions.transpose_solve, transposed_constants)
    x, auxiliary = jax.lax.custom_linear_solve(product, b, solve, transposed_solve, has_aux=True)
    return [*x, *auxiliary]


def _scan(equation: JaxprEqn, inputs: list[Array], rules: Rules) -> list[Array]:
    """A scan's inputs are constants, the state, and the arrays that it scans over, in that order.

    Its outputs are the state, and the stacked arrays. The groups are told apart by their shapes:
    an array that is scanned over or stacked has one more axis outside the body than inside it.
    """
    body = equation.params["jaxpr"]

    def num_unstacked(outside: Sequence[Atom], inside: Sequence[ShapedArray]) -> int:
        pairs = zip(array_types(outside), inside, strict=True)
        return sum(outer.ndim == within.ndim for outer, within in pairs)

    state_size = num_unstacked(equation.outvars, body.out_avals)
    num_constants = num_unstacked(equation.invars, body.in_avals) - state_size
    constants, start, scanned = _split(inputs, num_constants, state_size)

    def step(state: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        results = call(body, [*constants, *state, *row], rules)
        return results[:state_size], results[state_size:]

    state, stacked = jax.lax.scan(
        step, start, scanned, length=equation.params["length"], reverse=equation.params["reverse"]
    )
    return [*state, *stacked]


def _split(
    values: Sequence[Array], first_size: int, second_size: int
) -> tuple[list[Array], list[Array], list[Array]]:
    """Two groups of these sizes, and the rest."""
    end = first_size + second_size
    return list(values[:first_size]), list(values[first_size:end]), list(values[end:])
