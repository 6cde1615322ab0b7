"""Running a traced function again, with some operations replaced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from flowlib.runtime.operations import inner, primitives, variables

# rule(equation, *inputs) gives the equation's outputs as a list.
Rule = Callable[..., Sequence[Any]]
Rules = Mapping[str, Rule]

CALLS = frozenset({
    "jit", "pjit", "closed_call", "core_call", "checkpoint", "remat2", "custom_jvp_call",
    "custom_vjp_call", "custom_vmap_call",
})  # fmt: skip


def needed(jaxpr: Any, outputs: Sequence[Any]) -> tuple[list[Any], set[Any]]:
    """The equations that lead to these outputs, in order, and the variables that they read."""
    kept, live = [], variables(outputs)
    for equation in reversed(jaxpr.eqns):
        if live.intersection(equation.outvars):
            kept.append(equation)
            live |= variables(equation.invars)
    return kept[::-1], live


def evaluate(
    steps: Sequence[Any], known: Mapping[Any, Any], outputs: Sequence[Any], rules: Rules
) -> list[Any]:
    """Run equations, given the values of some variables.

    A call that holds an operation with a rule is opened, which drops any custom derivative that it
    has. So apply rules to a function after differentiating it.
    """
    values = dict(known)

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in steps:
        name, inputs = equation.primitive.name, [read(atom) for atom in equation.invars]
        if name in rules:
            results = rules[name](equation, *inputs)
        elif rules and any(primitives(called) & rules.keys() for called in inner(equation)):
            results = _open(equation, inputs, rules)
        else:
            results = apply(equation, *inputs)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in outputs]


def call(closed: Any, inputs: Sequence[Any], rules: Rules) -> list[Any]:
    """Run a whole traced function."""
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
    return evaluate(jaxpr.eqns, known, jaxpr.outvars, rules)


def apply(equation: Any, *inputs: Any, **changes: Any) -> list[Any]:
    """Run one equation as it is, or with some of its parameters changed."""
    parameters = equation.primitive.get_bind_params(equation.params | changes)
    with equation.ctx.manager:
        results = equation.primitive.bind(*inputs, **parameters)
    return list(results) if equation.primitive.multiple_results else [results]


def rewritten(function: Callable[..., Any], rules: Rules) -> Callable[..., Any]:
    """`function`, with each operation that has a rule replaced by that rule."""

    def run(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        return jax.tree.unflatten(
            jax.tree.structure(shapes), call(closed, jax.tree.leaves(args), rules)
        )

    return run


def hoisted(
    function: Callable[[Any], Any], example: Any, rules: Rules | None = None
) -> Callable[[Any], Any]:
    """`function` of one argument, with all that does not depend on the argument computed now.

    Data are arguments of compiled code here, so that new data need no compilation. XLA would then
    repeat their transformations, such as the log-factorials of counts, in every iteration of a
    loop. Any `rules` apply to the part that is computed now.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(example)
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    varying, each_time = set(jaxpr.invars), []
    for equation in needed(jaxpr, jaxpr.outvars)[0]:
        if variables(equation.invars) & varying:
            varying.update(equation.outvars)
            each_time.append(equation)
            continue
        inputs = {atom: known[atom] for atom in variables(equation.invars)}
        results = evaluate([equation], inputs, equation.outvars, rules or {})
        known.update(zip(equation.outvars, results, strict=True))
        if equation.primitive.name in ("broadcast_in_dim", "iota"):
            each_time.append(equation)  # these are free where they are used, but not when stored

    @jax.jit  # so that it is traced once, however often it is called
    def run(x: Any) -> Any:
        given = dict(zip(jaxpr.invars, jax.tree.leaves(x), strict=True))
        results = evaluate(each_time, known | given, jaxpr.outvars, {})
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def loop_parts(equation: Any, inputs: Sequence[Any], rules: Rules) -> tuple[Any, Any, list[Any]]:
    """The test, the body and the starting state of a while loop, as `lax.while_loop` takes them.

    Under `vmap` a loop has one test for each row, which `lax.while_loop` itself would refuse. Such
    a loop runs until every row has finished, and the rows that finish early keep their state.
    """
    given = equation.params
    first, second = given["cond_nconsts"], given["cond_nconsts"] + given["body_nconsts"]
    is_batched = given["cond_jaxpr"].out_avals[0].ndim > 0

    def unfinished(state: list[Any]) -> Any:
        return call(given["cond_jaxpr"], [*inputs[:first], *state], rules)[0]

    def body(state: list[Any]) -> list[Any]:
        after = call(given["body_jaxpr"], [*inputs[first:second], *state], rules)
        if not is_batched:
            return after
        rows = unfinished(state)
        return [
            jnp.where(jnp.expand_dims(rows, range(rows.ndim, new.ndim)), new, old)
            for new, old in zip(after, state, strict=True)
        ]

    return lambda state: jnp.any(unfinished(state)), body, list(inputs[second:])


def _open(equation: Any, inputs: list[Any], rules: Rules) -> Sequence[Any]:
    """Run an equation that calls other functions, with the rules applied inside them."""
    name, given = equation.primitive.name, equation.params
    if name in CALLS:
        called = given.get("call_jaxpr") or given.get("jaxpr") or given["call"]
        return call(called, inputs, rules)
    if name == "while":
        return jax.lax.while_loop(*loop_parts(equation, inputs, rules))
    if name == "cond":
        branches = [lambda *xs, b=branch: call(b, xs, rules) for branch in given["branches"]]
        return jax.lax.switch(inputs[0], branches, *inputs[1:])
    if name == "scan":
        return _open_scan(equation, inputs, rules)
    if name == "custom_linear_solve":
        lengths = given["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        own = inputs[start : start + lengths.solve]
        return call(given["jaxprs"].solve, [*own, *inputs[sum(lengths) :]], rules)
    return apply(equation, *inputs)


def _open_scan(equation: Any, inputs: list[Any], rules: Rules) -> list[Any]:
    body = equation.params["jaxpr"]

    def unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        # What is scanned over comes last, and has one more axis outside the body than inside.
        return sum(a.aval.ndim == b.ndim for a, b in zip(outside, inside, strict=True))

    carried = unstacked(equation.outvars, body.out_avals)
    shared = unstacked(equation.invars, body.in_avals) - carried

    def step(state: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        results = call(body, [*inputs[:shared], *state, *row], rules)
        return results[:carried], results[carried:]

    state, stacked = jax.lax.scan(
        step,
        inputs[shared : shared + carried],
        inputs[shared + carried :],
        length=equation.params["length"],
        reverse=equation.params["reverse"],
    )
    return [*state, *stacked]
