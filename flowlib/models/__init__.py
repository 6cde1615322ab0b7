"""A NumPyro model as a density on unconstrained space, with its checks and its predictions.

A *site* is NumPyro's word for a named `sample`, `deterministic` or `param` statement. A model is
run through NumPyro only to be traced. Samplers then evaluate the trace, and never the model itself.

Reading a model:

- `arguments`: the data that it is called with.
- `sites`: running it once, and the `Layout` of the sites that it has.
- `model`: a `Model`, which is the function, its arguments and its layout together.
- `conversions`: a repair to JAX, which lets a model be traced in both precisions.

Its posterior:

- `reparams`: reparameterisations of a site, such as partial non-centring.
- `density`: the log density, and the value of every site, at an unconstrained point.
- `discrete`, `labels`: summing discrete latents out, and drawing them afterwards.
- `posterior`: a `Posterior`, which is that density once it has been traced.
- `interface`, `description`, `targets`: what the rest of flowlib sees of it.
- `guide`: `AutoFlow`, a flow as a guide for NumPyro's SVI.

Its predictions:

- `forward`: running the model as a simulator.
- `prediction`, `prior`: posterior and prior predictive draws.

Mistakes that would silently give a wrong answer:

- `mistakes`: shapes that broadcast by accident, indices out of range, and the like.
- `codes`, `groups`: categories that are missing, or are numbered differently in new data.
- `errors`: the exceptions that report them.

Evaluating a user's code, whether or not it is a NumPyro model:

- `program`, `jaxprs`: a function that is traced once, and tools to rewrite its trace.
- `guards`, `guarded`: NaN in the place of an endless loop or an exception in a callback.
- `row_loop`: evaluation at many points, in a compiled loop.
- `linalg`: replacements for some of JAX's linear algebra.
"""
