import subprocess
import sys
import textwrap
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from threadpoolctl import threadpool_info, threadpool_limits

import flowlib
from flowlib.runtime import compiling, operations, threads, xla


@pytest.mark.slow
def test_batched_factorisations_on_every_core_do_not_deadlock():
    """XLA splits a batch of them over the same threads that are waiting for it."""
    script = """
        import jax, jax.numpy as jnp, numpy as np, flowlib
        from flowlib.runtime import threads

        def log_density(x):
            kernel = jnp.exp(-((t[:, None] - t) ** 2) * jnp.exp(x[0])) + jnp.eye(40)
            solved = jnp.linalg.solve(kernel, t) @ t + jnp.linalg.eigvalsh(kernel)[-1] / 100
            return -jnp.log(jnp.diag(jnp.linalg.cholesky(kernel))).sum() - solved - x @ x

        t, key = np.linspace(0, 1, 40), jax.random.key(0)
        target, flow = flowlib.Target(log_density, 1), flowlib.flows.Affine(0.0, 1.0)
        flowlib.importance_sample(key, target, flow, 4096)
        threads.parallel(
            lambda _: flowlib.fit_variational(key, target, flow, num_steps=5, progress_bar=False),
            range(2),
        )
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=600)


def test_overlapping_calls_leave_the_blas_threads_as_they_were():
    def counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    entered, may_leave = threading.Event(), threading.Event()

    def second():
        with threads.one_blas_thread():
            entered.set()
            may_leave.wait()

    with threadpool_limits(2, "blas"):
        thread = threading.Thread(target=second)
        with threads.one_blas_thread():
            thread.start()
            entered.wait()
            during = counts()
        may_leave.set()
        thread.join()
        assert (during, counts()) == ({1}, {2})


def test_compiled_programs_are_bounded_in_number_and_come_back_right(monkeypatch):
    monkeypatch.setattr(compiling, "MAX_PROGRAMS", 3)
    monkeypatch.setattr(compiling, "_programs", type(compiling._programs)())

    def log_density(x, y):
        return -jnp.sum((y - x) ** 2) / 2 - len(y) * jnp.log(2 * jnp.pi) / 2

    for length in [*range(1, 8), 1]:
        y = np.arange(length, dtype=float)
        found = flowlib.Target(log_density, 1, args=(y,)).log_density(np.ones((2, 1)))
        np.testing.assert_allclose(found, stats.norm(1).logpdf(y).sum(), rtol=1e-5)
    assert len(compiling._programs) == 3


def test_the_cost_of_a_model_counts_every_turn_of_its_loops():
    def cost(turns):
        def density(x):
            return jax.lax.scan(lambda x, _: (x * x, None), x, length=turns)[0][0]

        return operations.cost(density, 50)

    assert cost(200) - cost(100) == 100 * 50


def test_an_option_that_xla_refuses_is_dropped(monkeypatch):
    monkeypatch.setattr(xla, "OWN_REDUCTIONS", {"xla_cpu_no_such_option": True})
    assert compiling.compiled(lambda x: x + 1)(np.float32(1)) == 2
