"""The third stage of `infer`: the warm-up, in which the kernel is fitted to the target.

It goes in rounds. Each moves some points with the kernel as it stands, which also tunes NUTS's step
size, and refits the flow to where they went. A better flow moves the points better, and they in
turn give a better flow. Nothing here can bias the final draws, which are made with the kernel
frozen, and none of these points is kept as one.

There are two kinds of warm-up, and `stage` chooses between them:

- `particles`: hundreds of short chains, which weigh modes and can shape a curved flow;
- `chains`: a few long ones, in windows that grow as in Stan, with a linear flow.

Both pass a `state.Tuned` from one round to the next.
"""
