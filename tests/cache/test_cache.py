import errno
import os
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import flowlib
from flowlib import cache, flows, targets
from flowlib.cache import cached, keys
from flowlib.fitting import loop
from flowlib.storage import format as files
from tests import examples

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWLIB_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(folder):
    return sorted(folder.glob("results/*"))


def as_flowlibs(function):
    """The function as if it were one of flowlib's own, which are the only ones that are kept."""
    scope = function.__globals__ | {"__name__": "flowlib.pretend"}
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


@as_flowlibs
def noise(tag, size=4):
    """Another answer at each call, so that two equal answers prove a hit."""
    return np.frombuffer(os.urandom(size), np.uint8)


def test_the_same_call_is_read_back_with_its_time_and_another_is_computed():
    first, seconds = cache.timed(noise)("a", 16)
    again, same = cache.timed(noise)("a", 16)
    assert (again == first).all() and same == seconds > 0
    assert (cached(noise)("b", 16) != first).any()


def test_values_keep_their_structure_and_precision():
    @as_flowlibs
    def make():
        fit = flowlib.Fit(flows.Affine([1e9 + 0.5], 2.0), np.array([1.0, np.nan]), stages=(0, 5))
        return {("a", 1): [fit, None], "x": (np.float32(2), np.inf, jax.numpy.arange(3))}

    for found in (cached(make)(), cached(make)()):
        (fit, nothing), (scalar, infinite, array) = found["a", 1], found["x"]
        assert fit.flow.shift[0] == 1e9 + 0.5 and fit.stages == (0, 5) and nothing is None
        np.testing.assert_array_equal(fit.losses, [1.0, np.nan])
        assert (type(scalar), infinite, type(array)) == (np.float32, np.inf, np.ndarray)


def test_a_stored_result_is_the_real_one_and_can_be_extended(folder):
    target, options = targets.crescent(), {"num_samples": 50, "num_warmup": 50}
    real = flowlib.nuts(KEY, target, progress_bar=False, **options)
    cached(flowlib.nuts)(KEY, target, progress_bar=False, **options)
    stored = cached(flowlib.nuts)(KEY, targets.crescent(), **options)
    assert len(entries(folder)) == 1
    assert str(stored) == str(real) and stored.problems == real.problems
    longer, expected = (result.extend(KEY, 10, progress_bar=False) for result in (stored, real))
    np.testing.assert_array_equal(longer.samples["x"], expected.samples["x"])


def test_a_change_to_flowlib_is_a_miss(monkeypatch):
    first = cached(noise)("a", 16)
    monkeypatch.setattr(keys, "CODE", "edited")
    assert (cached(noise)("a", 16) != first).any()


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-3], lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b"x" * 99],
    ids=["empty", "cut short", "one bit", "foreign"],
)
def test_a_damaged_entry_is_computed_again_and_repaired(folder, damage):
    first = cached(noise)("a", 16)
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    second = cached(noise)("a", 16)
    assert (second != first).sum() > 4
    assert (cached(noise)("a", 16) == second).all()


def test_a_read_only_disk_serves_what_it_has_and_computes_the_rest(folder, monkeypatch):
    first = cached(noise)("a", 16)

    def refuse(*args):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(files, "write_atomically", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert (cached(noise)("a", 16) == first).all()
    assert cached(noise)("b", 16).shape == (16,)
    assert len(entries(folder)) == 1


def test_a_folder_that_cannot_be_made_is_no_fault(folder):
    folder.write_text("a file is in the way")
    cache.keep_compilations()
    assert cached(noise)("a").shape == (4,)


def test_past_the_limit_the_least_recently_used_goes_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 45_000)
    values = {tag: cached(noise)(tag, 10_000) for tag in "a"}
    (oldest,) = entries(folder)
    for tag in "bcd":
        values[tag] = cached(noise)(tag, 10_000)
    for entry in entries(folder):
        os.utime(entry, (1, 1) if entry == oldest else (2, 2))
    (own := folder / "results" / "notes.txt").write_bytes(bytes(99_000))
    os.utime(own, (0, 0))
    cached(noise)("a", 10_000)  # a use, which makes it the newest
    cached(noise)("e", 10_000)
    assert own.exists() and oldest.exists() and len(entries(folder)) == 5


def test_a_value_too_large_for_the_cache_is_only_returned(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    assert cached(noise)("a", 900).size == 900
    assert not entries(folder)


def test_four_threads_that_ask_at_once_share_one_computation():
    gate = threading.Barrier(4)

    def ask(_):
        gate.wait()
        return cached(noise)("a", 4_000_000).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(ask, range(4)))) == 1


def test_a_failed_call_stores_nothing(folder):
    @as_flowlibs
    def diverge():
        raise loop.TrainingDiverged("no")

    with pytest.raises(loop.TrainingDiverged):
        cached(diverge)()
    assert not entries(folder)


def test_what_cannot_be_identified_or_held_is_computed_afresh(folder):
    lock = threading.Lock()
    assert (cached(noise)(lock, 16) != cached(noise)(lock, 16)).any()
    assert cached(lambda: os.urandom(16))() != cached(lambda: os.urandom(16))()
    assert cached(targets.crescent)().dim == 2
    assert not entries(folder)


@pytest.mark.slow
def test_another_process_finds_the_results_and_the_compilations(folder):
    script = """
import jax, numpy as np, numpyro, numpyro.distributions as dist, flowlib
from flowlib import cache
cache.keep_compilations()
def model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Beta(1.0, 2.0))), obs=y)
target = flowlib.Target.from_numpyro(model, (np.ones(3),))
short = {"num_warmup": 5, "num_samples": 5, "progress_bar": False}
print(cache.timed(flowlib.nuts)(jax.random.key(0), target, **short)[1])
"""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in range(2)
    )
    assert first == second
    assert any(folder.glob("compiled/*-cache"))  # the pattern that the size limit looks for


def test_infer_is_cached_with_a_bare_model(folder, key):
    first, again = (
        cached(flowlib.infer)(key, examples.conjugate, ([0.5, 1.5],), progress_bar=False)
        for _ in range(2)
    )
    assert len(entries(folder)) == 1
    assert again.target.coordinate_names == ["mu"]
    np.testing.assert_array_equal(again.samples["mu"], first.samples["mu"])


def test_other_data_by_a_handler_get_their_own_posterior(key):
    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(0, 100))).expand([4]))

    for value in (1.0, 50.0):
        conditioned = numpyro.handlers.condition(model, {"y": np.full(4, value)})
        result = cached(flowlib.infer)(key, conditioned, progress_bar=False)
        assert result.samples["m"].mean() == pytest.approx(value, abs=0.1)
