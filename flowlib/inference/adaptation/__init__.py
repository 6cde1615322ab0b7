"""The third stage of `infer`: the warm-up, in which the kernel is fitted to the target.

It goes in rounds. Each moves some points with the kernel as it stands, which also tunes NUTS's step
size, and refits the flow to where they went. A better flow moves the points better, and they in
turn give a better flow. Nothing here can bias the final draws, which are made with the kernel
frozen, and none of these points is kept as one.

There are two kinds of warm-up, and `stage` chooses between them:

- `particles`: hundreds of short chains, which weigh modes and can shape a curved flow;
- `chains`: a few long ones, in windows that grow as in Stan, with a linear flow.

Either stops once its points have stopped drifting and the kernel is good: most jumps are accepted,
or trees are short. Particles also stop when a refit gains little, and hand over to chains if hardly
any jump is accepted. `max_rounds` and the budget limit both. `config.Adaptation` has the figures.

Both pass a `state.Tuned` from one round to the next.
"""
