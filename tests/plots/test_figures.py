import base64
import io
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

import flowlib
from flowlib import flows, plots, targets

# Machado, Oliveira and Fernandes 2009, at full severity, on linear RGB.
VISIONS = {
    "normal": np.eye(3),
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
TOGETHER = [
    ("NUTS", "NeuTra", "flow matching", "mistake", "BNAF", "IAF"),
    ("BNAF", "IAF", "planar", "radial", "coupling", "spline"),
    ("flow matching", "score matching"),
    ("NUTS", "infer"),
]
CLOUD = np.random.default_rng(0).normal([1.5, -1.5], 0.1, (500, 2))


def linear(colour):
    rgb = np.array(to_rgb(colour))
    return np.where(rgb < 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)


def lab(rgb):
    white_scaled = [[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]]
    x, y, z = np.cbrt(np.dot(white_scaled, rgb.clip(0.01, 1)))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


def contrast(first, second):
    low, high = sorted(linear(c) @ [0.2126, 0.7152, 0.0722] + 0.05 for c in (first, second))
    return high / low


def images(figure):
    found = re.findall(r"base64,([^\"]+)", figure.markup)
    return [imread(io.BytesIO(base64.b64decode(text))) for text in found]


def painted(image, method):
    """The rows and columns, as shares of the image, of the pixels in a method's colour."""
    near = np.abs(image[..., :3] - to_rgb(plots.colour(method))).max(-1) < 0.02
    return np.argwhere(near & (image[..., 3] > 0.3)) / image.shape[:2]


@pytest.mark.parametrize("vision", VISIONS)
def test_methods_that_appear_together_differ_in_every_kind_of_vision(vision):
    for group in TOGETHER:
        seen = {m: lab(np.dot(VISIONS[vision], linear(plots.colour(m)))) for m in group}
        for a, b in itertools.combinations(group, 2):
            assert np.linalg.norm(seen[a] - seen[b]) > 10, (a, b)


@pytest.mark.parametrize("page", ["#ffffff", "#181c1a"])
def test_ink_and_colours_show_on_either_page(page):
    assert contrast(plots.INK, page) > 3.9
    assert min(contrast(colour, page) for colour in plots.COLOURS.values()) > 2


@pytest.mark.parametrize(
    "draw",
    [
        lambda: plots.draws(CLOUD, "IAF", "draws", extent=3),
        lambda: plots.thumbnail(CLOUD, "IAF", extent=3),
        lambda: plots.cells(CLOUD * [1, 1 / 3], "IAF", "cells"),
        lambda: plots.density(
            targets.gaussian_mixture([[1.5, -1.5]], 0.2), "p", method="IAF", extent=3
        ),
    ],
    ids=["draws", "thumbnail", "cells", "density"],
)
def test_mass_at_the_lower_right_is_drawn_there_on_a_clear_page(draw):
    (image,) = images(draw())
    row, column = painted(image, "IAF").mean(0)
    assert row > 0.45 and column > 0.7
    assert image[0, 0, 3] == 0


def test_a_pullback_is_drawn_in_the_base():
    target, flow = targets.gaussian_mixture([[9.0, 0.0]], 0.2), flows.Affine([10.5, 0.0], 1.0)
    (image,) = images(plots.density(target, "", through=flow, method="IAF"))
    assert 0.35 < painted(image, "IAF")[:, 1].mean() < 0.45


def test_paths_stop_at_the_time_asked_for():
    path = np.linspace([-2.5, 0], [2.5, 0], 11)[None]
    reach = [
        painted(images(plots.paths(path, "IAF", "", until=t))[0], "IAF")[:, 1].max()
        for t in (0, 0.5, 1)
    ]
    assert reach[1] == pytest.approx((reach[0] + reach[2]) / 2, abs=0.01) and reach[2] > 0.85


def test_warps_show_the_base_and_each_layer():
    base, same, moved = images(
        plots.warps([flows.Affine([0, 0], 1), flows.Affine([1, 0], 1)], ["a", "b"])
    )
    centres = [painted(image, "NUTS")[:, 1].mean() for image in (base, same, moved)]
    assert centres[0] == pytest.approx(centres[1]) and centres[2] > centres[1] + 0.05


def test_diverged_fits_and_skipped_steps_still_draw():
    assert not images(plots.thumbnail(np.full((9, 2), np.nan), "IAF"))[0][..., 3].any()
    runs = {"none": ("BNAF", []), "gaps": ("IAF", [3.0, np.nan, 2.0, 1.0, 0.5])}
    (image,) = images(plots.losses(runs, "losses"))
    assert len(painted(image, "IAF")) and not len(painted(image, "BNAF"))


def test_names_that_hold_html_stay_text():
    name = '"><script>x</script>'
    small = plots.thumbnail(CLOUD, "IAF", name)
    for shown in (
        plots.draws(CLOUD, "IAF", name),
        plots.strip(name, [small]),
        plots.table([{name: name}]),
    ):
        assert "<script" not in shown.markup and "&lt;script" in shown.markup


def test_figures_are_the_same_from_four_threads_and_under_another_style():
    def draw(shift):
        return plots.draws(CLOUD - shift, "IAF", "draws").markup

    alone = list(map(draw, range(4)))
    dark = {"text.color": "w", "axes.facecolor": "k", "xtick.color": "w"}
    with matplotlib.rc_context(dark), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(draw, range(4))) == alone


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="2 dimensions"):
        plots.density(targets.funnel(3), "")
    with pytest.raises(ValueError, match=r"shaped \(\.\.\., 2\)"):
        plots.draws(np.zeros((4, 3)), "IAF", "")


@pytest.mark.parametrize(
    "draw",
    [
        lambda flow, x: plots.draws(x, "mine", ""),
        lambda flow, x: plots.density(flow, ""),
        lambda flow, x: plots.density(targets.gaussian_mixture([[1e9, -50.0]], [[2, 0.01]]), ""),
        lambda flow, x: plots.density(flowlib.Target(lambda x: flow.log_prob(x), 2), ""),
    ],
    ids=["draws", "flow", "target with exact draws", "target with none"],
)
@pytest.mark.slow
def test_a_picture_frames_the_mass_in_its_own_units(draw):
    centre, spread = np.array([1e9, -50.0]), np.array([2, 0.01])
    x = np.random.default_rng(0).normal(centre, spread, (2000, 2))
    axes = draw(flows.Affine(centre, spread), x).figure.axes[0]
    reach = np.abs(np.array([axes.get_xlim(), axes.get_ylim()]).T - centre) / spread
    assert ((reach > 2.5) & (reach < 5)).all()
    for image in axes.images:  # a density is a smooth hill, however far it is from the origin
        assert len(np.unique(image.get_array()[64])) > 60


def test_any_method_has_a_colour_and_a_table_names_the_axes():
    assert plots.colour("HMC") == plots.colour("HMC") != plots.colour("truth")
    axes = plots.draws(pd.DataFrame(CLOUD, columns=["mass", "radius"]), "HMC", "").figure.axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("mass", "radius")
