"""The search for modes.

An optimiser finds a mode by the size of its basin, where tempering weighs it by its volume. So the
two fail differently: tempering misses a mode that is narrow, and optimising misses mass that has no
maximum. `infer` does both.

- `rounds` runs the search, and decides when to stop.
- `steps` are the things that a round does, each a function from one `state` to the next.
- `optimiser`, `screening`, `maxima` and `symmetries` are their tools.
- `scouting` takes the place of all that in many dimensions.
"""
