"""Running a benchmark's rows in fresh processes, and keeping each row's figures on disk."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


def folder(smoke: bool) -> Path:
    """Where rows are kept. A smoke run never overwrites a real one."""
    path = ROOT / "benchmarks" / "results" / ("smoke" if smoke else "")
    path.mkdir(parents=True, exist_ok=True)
    return path


def write(name: str, figures: Any, smoke: bool) -> None:
    (folder(smoke) / f"{name}.json").write_text(json.dumps(figures, indent=1, default=float))


def read(name: str, smoke: bool) -> Any:
    """A row's figures, or None if it has not been run."""
    path = folder(smoke) / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def in_process(
    module: str, function: str, *args: Any, limit: float | None = None, **variables: str
) -> dict[str, Any]:
    """The figures from `function(*args)` in a new process with no compilation cache of JAX's.

    "process" is added, the wall time from start to exit; so are "cpu" and "gigabytes".
    """
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    code = f"import {module} as m, benchmarks.stored as s; s.report(m.{function}(*{args!r}))"
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT, env=environment | variables, stdout=subprocess.PIPE, text=True, check=True,
        timeout=limit,
    )  # fmt: skip
    return json.loads(done.stdout.splitlines()[-1]) | {"process": time.perf_counter() - start}


def report(figures: dict[str, Any]) -> None:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(json.dumps(figures | {"gigabytes": peak, "cpu": time.process_time()}, default=float))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A Markdown table, unless it has no rows. None, for a row not yet run, prints as a dash."""

    def text(cell: Any) -> str:
        if isinstance(cell, float):
            return f"{cell:.3g}" if abs(cell) < 100 else f"{cell:,.0f}"
        return "–" if cell is None else str(cell)

    if rows := list(rows):
        for cells in (header, ["---"] * len(header), *rows):
            print("| " + " | ".join(map(text, cells)) + " |")
        print()
