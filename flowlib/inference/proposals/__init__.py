"""The flows that `infer` fits to its points, and proposes from.

Each is a `fitting.regression.proposal.Proposal`: a mixture of triangular maps, followed by an outer
flow. All are fitted in NumPy, by regression or by expectation–maximisation, so that choosing among
them compiles nothing.

- For particles, `choice` scores the families in `families` on held-out draws.
- For a few chains, `windows` fits a linear flow from `low_rank`.
"""
