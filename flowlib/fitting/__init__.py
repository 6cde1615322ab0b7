"""Ways to fit a flow.

`loop` is the one training loop, and shows how to add an objective. `variational`, `likelihood` and
`matching` each give it an objective, and return a `Fit`. The flows in `regression` are fitted by
least squares and expectation–maximisation, without that loop.
"""
