"""A real marimo server and a real Chromium, for the viewer's benchmark and the browser tests."""

import contextlib
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

# Whether a lesson's page has no cell that is being computed, or is waiting for one.
IS_FINISHED = """() => document.body?.dataset.flowlib === "done"
    && !document.querySelector(".marimo-output-loading")"""


def find_chromium() -> str | None:
    """Chromium's path, if it is on PATH."""
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    """A headless browser."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        yield browser
        browser.close()


@contextlib.contextmanager
def serve(*arguments: str | Path) -> Iterator[str]:
    """Run `python -m ARGUMENTS` as a marimo server on a free local port, and yield its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--headless", "--no-token", "--port", str(port)]
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while not _listening(port):
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"The server stopped:\n{log.read().decode()}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        except Exception as error:
            log.seek(0)
            error.add_note(f"The server's log ends:\n{log.read().decode(errors='replace')[-4000:]}")
            raise
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(5)
            server.kill()
            server.wait()


def _listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
