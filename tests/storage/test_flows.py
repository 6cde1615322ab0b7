import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import flowlib
from flowlib import FileFormatError, flows
from flowlib.flows.network import Network
from flowlib.flows.splines import SplineLayer
from flowlib.storage import format as storage
from tests.families import FAMILIES, shaken

SAVED = Path(__file__).parent.parent / "saved"
EXPECTED = json.loads((SAVED / "expected.json").read_text())


def parts(path):
    with safetensors.safe_open(path, "numpy") as opened:
        return opened.metadata(), safetensors.numpy.load_file(path)


def rewrite(path, description, tensors):
    """A file with a made-up description and a checksum to match."""
    text = json.dumps(description)
    metadata = {"flowlib": "1", "flow": text, "sha256": storage._digest(text, tensors)}
    safetensors.numpy.save_file(tensors, path, metadata)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_is_the_same_after_saving(name, key, tmp_path):
    flow = shaken(FAMILIES[name](key, 2), 0)
    flowlib.save(tmp_path / "flow", flow)
    jax.tree.map(np.testing.assert_array_equal, flow, flowlib.load(tmp_path / "flow"))


@pytest.mark.parametrize("name", [name for name in EXPECTED if name != "conditional"])
def test_a_saved_flow_gives_the_numbers_that_it_gave_when_written(name):
    flow = flowlib.load(SAVED / f"{name}.safetensors")
    x, log_det = flow.forward_and_log_det([0.3, -1.2])
    np.testing.assert_allclose([*np.asarray(x), log_det], EXPECTED[name], rtol=1e-4, atol=1e-5)


def test_a_saved_conditional_flow_gives_the_numbers_that_it_gave_when_written(key):
    flow = flowlib.load(SAVED / "conditional.safetensors")
    found = [*np.ravel(flow.sample(key, 2, [0.2, 0.4])), flow.log_prob([0.1, 0.3], [0.2, 0.4])]
    np.testing.assert_allclose(found, EXPECTED["conditional"], atol=1e-3)


@pytest.mark.slow
def test_a_training_checkpoint_of_format_1_is_resumed(key, tmp_path):
    rng = np.random.default_rng(0)
    theta = rng.uniform(-1, 1, (200, 2))
    x = theta**2 + theta[:, ::-1] + rng.normal(0, 0.1, (200, 2))
    path = shutil.copy(SAVED / "training.checkpoint", tmp_path)
    kept = storage.load_tree(path)[1]["arrays"][-3]
    options = {"width": 8, "depth": 1, "num_steps": 300, "batch_size": 64, "progress_bar": False}
    fit = flowlib.fit_posterior(key, theta, x, bounds=(-1, 1), checkpoint=path, **options)
    np.testing.assert_array_equal(fit.losses[:200], kept)
    unbroken = EXPECTED["conditional"][-1]
    assert fit.flow.log_prob([0.1, 0.3], [0.2, 0.4]) == pytest.approx(unbroken, abs=0.02)


def test_a_file_cut_anywhere_says_that_it_is_cut(tmp_path):
    whole = (SAVED / "iaf.safetensors").read_bytes()
    for size in [0, 3, 8, 9, 100, len(whole) - 200, len(whole) - 1]:
        (tmp_path / "flow").write_bytes(whole[:size])
        with pytest.raises(FileFormatError, match="cut short"):
            flowlib.load(tmp_path / "flow")


@pytest.mark.parametrize(
    "content",
    [b"x,y\n1,2\n3,4\n", b"\x80\x04\x95 a pickle", safetensors.numpy.save({"a": np.ones(2)})],
)
def test_a_foreign_file_says_that_it_is_foreign(content, tmp_path):
    (tmp_path / "flow").write_bytes(content)
    with pytest.raises(FileFormatError, match="not a flowlib file"):
        flowlib.load(tmp_path / "flow")


def test_a_newer_file_says_to_upgrade(tmp_path):
    metadata, tensors = parts(SAVED / "iaf.safetensors")
    safetensors.numpy.save_file(tensors, tmp_path / "flow", metadata | {"flowlib": "99"})
    with pytest.raises(FileFormatError, match="newer version"):
        flowlib.load(tmp_path / "flow")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    path = tmp_path / "flow"
    path.write_bytes((SAVED / "iaf.safetensors").read_bytes())
    os.truncate(path, 2**33)
    with pytest.raises(FileFormatError, match="past the limit"):
        flowlib.load(path)


@settings(max_examples=60)
@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_a_flipped_bit_never_changes_a_flow_silently(place, bit, tmp_path):
    content = bytearray((SAVED / "spline.safetensors").read_bytes())
    content[int(place * len(content))] ^= 1 << bit
    (tmp_path / "flow").write_bytes(content)
    try:
        flow = flowlib.load(tmp_path / "flow")
    except FileFormatError:
        return
    assert storage.digest(flow) == storage.digest(flowlib.load(SAVED / "spline.safetensors"))


HOSTILE = st.recursive(
    st.sampled_from(
        [None, -1, 0, 10**12, 1e300, "os.system", "Chain", "Flow", "0", {"tensor": "0"}]
    ),
    lambda inner: (
        st.lists(inner, max_size=3) | st.fixed_dictionaries({"kind": inner, "fields": inner})
    ),
    max_leaves=4,
)


@settings(max_examples=120)
@given(name=st.sampled_from(sorted(FAMILIES.keys() & EXPECTED.keys())), data=st.data())
def test_a_made_up_description_can_neither_allocate_much_nor_import(name, data, tmp_path):
    flowlib.load(SAVED / f"{name}.safetensors")  # whatever an honest file imports is now in
    metadata, tensors = parts(SAVED / f"{name}.safetensors")
    description = json.loads(metadata["flow"])

    def slots(node):
        for index, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield node, index
            if isinstance(child, dict | list):
                yield from slots(child)

    if data.draw(st.booleans()):
        node, index = data.draw(st.sampled_from(list(slots(description))))
        node[index] = data.draw(HOSTILE)
    else:
        shape = data.draw(st.sampled_from([(), (0, 10**9), (9999, 0, 9999), (3,), (2, 2, 2)]))
        tensors[data.draw(st.sampled_from(sorted(tensors)))] = np.ones(shape, np.float32)
    rewrite(tmp_path / "flow", description, tensors)

    modules = set(sys.modules)
    tracemalloc.start()
    try:
        assert isinstance(flowlib.load(tmp_path / "flow"), flows.Part)
    except FileFormatError as error:
        assert "damaged" in str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 50e6
    assert set(sys.modules) == modules


def test_a_kill_during_save_leaves_the_old_file_and_the_next_save_tidies_up(tmp_path):
    path = tmp_path / "flow"
    flowlib.save(path, flows.Affine(1.0, 2.0))
    script = (
        "import os, sys, flowlib\n"
        "os.fsync = lambda descriptor: os._exit(9)\n"
        "flowlib.save(sys.argv[1], flowlib.flows.Affine(5.0, 5.0))"
    )
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == 9
    assert flowlib.load(path).shift == 1.0
    assert len(list(tmp_path.iterdir())) == 2
    flowlib.save(tmp_path / "other", flows.Affine(1.0, 2.0))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["flow", "other"]


def test_threads_that_save_into_one_folder_leave_each_other_alone(tmp_path):
    def save(index):
        flowlib.save(tmp_path / str(index), flows.Affine(index, 1.0))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save, range(64)))
    assert sorted(flowlib.load(file).shift[0] for file in tmp_path.iterdir()) == list(range(64))


@pytest.mark.parametrize("trick", ["many bins", "long text"])
def test_a_small_file_cannot_ask_for_the_square_of_its_size(trick, tmp_path):
    if trick == "many bins":
        network = Network(np.random.default_rng(0), (1, 3 * 8000 + 3), gain=0.1)
        layer = SplineLayer(network, np.zeros((1, 2)), np.arange(2))
        storage.save_tree(tmp_path / "tree", layer)
        metadata, tensors = parts(tmp_path / "tree")
        description = json.loads(metadata["tree"])
    else:
        fields = {"indices": ["a" * 8000] + [""] * 8000, "move_first": True}
        description, tensors = {"kind": "Permutation", "fields": fields}, {}
    rewrite(tmp_path / "flow", description, tensors)
    tracemalloc.start()
    with pytest.raises(FileFormatError, match="damaged"):
        flowlib.load(tmp_path / "flow")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
