"""`marimo run` on the packaged notebooks, with flowlib's own page in front of them."""

import importlib
import runpy
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from starlette.authentication import has_required_scope
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from flowlib.export import gallery, pages
from flowlib.runtime import lazy

# Visitors share these, so the time at the front door is used to import them.
SLOW_IMPORTS = ("flowlib.lessons.memory", "flowlib.widgets.films", "blackjax", "diffrax")


class FrontDoor:
    """Answers in place of marimo's gallery, once marimo has let the visitor in."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        cards = {f"?file={quote(path.name)}": gallery.card(path) for path in gallery.notebooks()}
        self.page = pages.index(cards, live=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> Any:
        is_door = scope["type"] == "http" and _asks_for_the_gallery(Request(scope))
        await (HTMLResponse(self.page) if is_door else self.app)(scope, receive, send)


MIDDLEWARE = Middleware(FrontDoor)


def serve(arguments: Sequence[str]) -> None:
    """Run until stopped. The arguments are those of `marimo run`."""
    threading.Thread(target=_import_ahead, daemon=True).start()
    # marimo finds middleware by entry points. One that came with the package would put this door
    # before every marimo server, so it is declared in a folder that only this process reads.
    with tempfile.TemporaryDirectory() as folder:
        (plugin := Path(folder, "flowlib_door-1.dist-info")).mkdir()
        (plugin / "METADATA").write_text("Name: flowlib-door\nVersion: 1\n")
        (plugin / "entry_points.txt").write_text(
            f"[marimo.server.asgi.middleware]\nflowlib = {__name__}:MIDDLEWARE\n"
        )
        sys.path.append(folder)
        sys.argv = ["marimo", "run", str(gallery.notebooks()[0].parent), *arguments]
        runpy.run_module("marimo", run_name="__main__")


def _import_ahead() -> None:
    with lazy.importing:
        for name in SLOW_IMPORTS:
            importlib.import_module(name)


def _asks_for_the_gallery(request: Request) -> bool:
    is_home = request.url.path.rstrip("/") == request.app.state.base_url.rstrip("/")
    is_for_marimo = "file" in request.query_params or "access_token" in request.query_params
    return is_home and not is_for_marimo and has_required_scope(request, ["read"])
