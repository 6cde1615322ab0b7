"""`marimo run` on the packaged notebooks, with flowlib's own page in front of them.

The page comes through marimo's entry point for middleware, which `pyproject.toml` declares. marimo
loads that in every server, so it does nothing unless the server was started by `serve`.

`marimo.create_asgi_app` would need no entry point. But it has none of the options of `marimo run`,
and it lets pages of any other site call the server.
"""

import importlib
import runpy
import sys
import threading
from collections.abc import Sequence
from urllib.parse import quote

from starlette.authentication import has_required_scope
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from flowlib.runtime import lazy

# Visitors share these, so the time that they spend on the front page is used to import them.
SLOW_IMPORTS = ("flowlib.lessons.memory", "flowlib.widgets.films", "blackjax", "diffrax")

_is_flowlibs_server = threading.Event()


def serve(arguments: Sequence[str]) -> None:
    """Run until stopped. The arguments are those of `marimo run`."""
    from flowlib.export import gallery

    _is_flowlibs_server.set()
    threading.Thread(target=_import_ahead, daemon=True).start()
    sys.argv = ["marimo", "run", str(gallery.notebooks()[0].parent), *arguments]
    runpy.run_module("marimo", run_name="__main__")


def with_front_page(app: ASGIApp) -> ASGIApp:
    """Answer in the place of marimo's gallery, once marimo has let the visitor in."""
    if not _is_flowlibs_server.is_set():
        return app
    from flowlib.export import gallery, pages

    cards = {f"?file={quote(path.name)}": gallery.card(path) for path in gallery.notebooks()}
    page = pages.index(cards, live=True)

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        is_front_page = scope["type"] == "http" and _asks_for_the_gallery(Request(scope))
        responder = HTMLResponse(page) if is_front_page else app
        await responder(scope, receive, send)

    return respond


MIDDLEWARE = Middleware(with_front_page)


def _import_ahead() -> None:
    with lazy.importing:
        for name in SLOW_IMPORTS:
            importlib.import_module(name)


def _asks_for_the_gallery(request: Request) -> bool:
    is_home = request.url.path.rstrip("/") == request.app.state.base_url.rstrip("/")
    is_for_marimo = "file" in request.query_params or "access_token" in request.query_params
    return is_home and not is_for_marimo and has_required_scope(request, ["read"])
