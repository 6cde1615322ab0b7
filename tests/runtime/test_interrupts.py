"""Ctrl-C stops a long call, and how a run is split into calls does not change its result."""

import os
import signal
import threading

import jax
import numpy as np
import pytest

import flowlib
from flowlib import flows
from flowlib.fitting.sweep import sweep
from flowlib.runtime import pacing

QUIET = {"progress_bar": False}
NORMAL = flowlib.Target(lambda x: -(x @ x) / 2, 1)
FLOW = flows.Affine(0.0, 2.0)
ENDLESS = {"num_steps": 10**7, **QUIET}


@pytest.fixture
def sigint():
    """A job that a shell runs in the background starts with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    "call",
    [
        lambda key: flowlib.nuts(key, NORMAL, num_samples=10**8, **QUIET),
        lambda key: flowlib.infer(key, NORMAL, num_samples=10**8, **QUIET),
        lambda key: flowlib.fit_variational(key, NORMAL, FLOW, **ENDLESS),
        lambda key: sweep(key, NORMAL, lambda *_: FLOW, [0], num_seeds=4, **ENDLESS),
    ],
)
@pytest.mark.usefixtures("sigint")
@pytest.mark.slow
def test_ctrl_c_stops_a_call_that_would_run_for_hours_and_its_threads(call, key):
    before = set(threading.enumerate())
    threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        call(key)
    workers = [thread for thread in set(threading.enumerate()) - before if not thread.daemon]
    for worker in workers:
        worker.join(120)
    assert not any(worker.is_alive() for worker in workers)


def test_slow_steps_are_taken_one_at_a_time_and_quick_ones_in_full_chunks(monkeypatch):
    def sizes(seconds):
        clock = [0.0]
        monkeypatch.setattr(pacing, "perf_counter", lambda: clock[0])
        for _, size in pacing.Pace(100).split(0, 300):
            clock[0] += seconds * size
            yield size

    assert list(sizes(2.0)) == [1] * 300
    assert list(sizes(1e-4)) == [1, 10, 100, 100, 89]


def test_results_do_not_depend_on_the_clock(key, monkeypatch):
    def run():
        fit = flowlib.fit_variational(key, NORMAL, FLOW, num_steps=150, **QUIET)
        draws = flowlib.neutra(key, NORMAL, FLOW, num_warmup=60, num_samples=30, **QUIET)
        return fit.losses, draws.unconstrained, draws.stats

    quick, ticks = run(), iter(range(0, 10**9, 1000))
    monkeypatch.setattr(pacing, "perf_counter", lambda: next(ticks))
    jax.tree.map(np.testing.assert_array_equal, run(), quick)
