"""Drawing a distribution, or opening a picture of one, as cameras and editors save them."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect

import flowlib
from benchmarks.browser import serve
from flowlib.export import gallery
from tests.browser.driving import menu, opacity, visit

pytestmark = pytest.mark.browser

# An L, in a grid of four by four, which no turn or mirror leaves alone.
SHAPE = np.array([[0, 0, 0, 0], [0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]], float)
INK = np.kron(SHAPE, np.ones((150, 150)))
PLAIN = Image.fromarray(np.uint8(255 * (1 - INK)))


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def held_sideways():
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation: turn it clockwise to show it
    return saved(PLAIN.rotate(90), "JPEG", exif=exif)


def photographed():
    """Pencil on grainy paper, with more light on one side."""
    light = np.linspace(150, 235, len(INK)) * (1 - 0.6 * INK)
    grain = np.random.default_rng(0).normal(0, 5, (*INK.shape, 3))
    return saved(Image.fromarray(np.uint8(light[..., None] * [1, 0.96, 0.85] + grain)), "JPEG")


def on_clear(level):
    return Image.merge("LA", [Image.new("L", PLAIN.size, level), ImageOps.invert(PLAIN)])


FILES = {
    "grey PNG": lambda: saved(PLAIN, "PNG"),
    "one-bit PNG": lambda: saved(PLAIN.convert("1"), "PNG"),
    "16-bit PNG": lambda: saved(Image.fromarray(np.uint16(65535 * (1 - INK))), "PNG"),
    "palette PNG": lambda: saved(ImageOps.colorize(PLAIN, "red", "yellow").convert("P"), "PNG"),
    "white on black": lambda: saved(ImageOps.invert(PLAIN), "PNG"),
    "black on clear": lambda: saved(on_clear(0), "PNG"),
    "white on clear": lambda: saved(on_clear(255), "PNG"),
    "progressive JPEG": lambda: saved(PLAIN.convert("RGB"), "JPEG", progressive=True, quality=30),
    "CMYK JPEG": lambda: saved(PLAIN.convert("CMYK"), "JPEG"),
    "12 megapixels": lambda: saved(PLAIN.resize((3500, 3500)), "JPEG"),
    "not square": lambda: saved(PLAIN.crop((0, 100, 600, 500)), "PNG"),
    "held sideways": held_sideways,
    "photographed": photographed,
}
REFUSED = {
    "not a picture": lambda: b"a,b\n1,2\n",
    "is blank": lambda: saved(Image.new("L", (40, 40), 255), "PNG"),
    "limit of 25 MB": lambda: bytes(25_000_001),
    "limit of 60 megapixels": lambda: saved(Image.new("1", (8000, 8000)), "PNG"),
}


@pytest.fixture(scope="module")
def pad(browser):
    notebook = Path(__file__).with_name("pad.py")
    with (
        serve("marimo", "run", notebook) as address,
        visit(browser, address, has_touch=True) as page,
    ):
        yield page


def ink_after(page, action):
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("output")).to_have_text(str(np.zeros((4, 4)).tolist()))
    action()
    expect(page.locator("output")).not_to_have_text(str(np.zeros((4, 4)).tolist()))
    return np.array(json.loads(page.locator("output").inner_text()))


def choose(page, content):
    file = {"name": "mine.png", "mimeType": "image/png", "buffer": content}
    page.locator(".flowlib-sketch input[type=file]").set_input_files(file)


@pytest.mark.parametrize("kind", FILES)
def test_a_picture_gives_the_same_ink_however_it_was_saved(pad, kind):
    ink = ink_after(pad, lambda: choose(pad, FILES[kind]()))
    np.testing.assert_allclose(ink / ink.sum(), SHAPE / SHAPE.sum(), atol=0.04)


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_with_its_cause_and_the_drawing_stays(pad, cause):
    before = ink_after(pad, lambda: choose(pad, FILES["grey PNG"]()))
    choose(pad, REFUSED[cause]())
    expect(pad.get_by_role("alert").filter(has_text=cause)).to_be_visible()
    expect(pad.locator("output")).to_have_text(str(before.tolist()))


def test_a_finger_draws_and_undo_takes_it_back(pad):
    canvas = pad.locator(".flowlib-sketch canvas")
    ink = ink_after(pad, lambda: canvas.tap(position={"x": 280, "y": 40}))
    assert np.argwhere(ink).tolist() == [[0, 3]]
    pad.get_by_role("button", name="Undo").click()
    expect(pad.locator("output")).to_have_text(str(np.zeros((4, 4)).tolist()))


def test_a_stroke_is_learned_live_and_its_flow_can_be_downloaded(browser):
    notebook = next(path for path in gallery.notebooks() if path.stem == "picture")
    with (
        serve("marimo", "run", notebook) as address,
        visit(browser, address + "?steps=500") as page,
    ):
        outcome = page.get_by_text("That is a replay")
        expect(outcome).to_be_visible()
        page.get_by_role("button", name="Clear", exact=True).click()
        expect(page.get_by_text("The page is blank")).to_be_visible()
        box = page.locator(".flowlib-sketch canvas").bounding_box()
        page.mouse.move(box["x"] + 0.1 * box["width"], box["y"] + 0.25 * box["height"])
        page.mouse.down()
        page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 0.25 * box["height"], steps=4)
        page.mouse.up()
        expect(page.get_by_text("Draws after").first).to_be_visible()
        button = page.get_by_text("the independent flow").last
        expect(button).to_be_visible()
        assert opacity(outcome) == 1
        with page.expect_download() as download:
            button.click()
        flow = flowlib.load(download.value.path())
    draws = np.asarray(flow.forward(np.random.default_rng(0).standard_normal((2000, 2))))
    np.testing.assert_allclose(draws.mean(0), [-1, 1.25], atol=0.1)


def test_undo_brings_back_a_drawing_that_a_preset_replaced(browser):
    notebook = next(path for path in gallery.notebooks() if path.stem == "picture")
    with (
        serve("marimo", "run", notebook) as address,
        visit(browser, address + "?steps=500") as page,
    ):
        canvas, pixels = page.locator(".flowlib-sketch canvas"), "canvas => canvas.toDataURL()"
        canvas.click(position={"x": 20, "y": 20})
        drawing = canvas.evaluate(pixels)
        canvas.evaluate("canvas => canvas.classList.add('old')")
        menu(page, "Preset").select_option("spiral")
        expect(page.locator(".old")).to_have_count(0)
        assert canvas.evaluate(pixels) != drawing
        page.get_by_role("button", name="Undo").click()
        assert canvas.evaluate(pixels) == drawing
