"""Running a contender in a process of its own, and watching its memory from outside."""

import json
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import psutil


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int  # resident, of the process and its children together
    result: Any  # what it printed, as JSON


def watch(*command: object) -> Run:
    with tempfile.TemporaryFile() as output:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen([str(word) for word in command], stdout=output)
        family, polls = [process], 0
        while process.poll() is None:
            with suppress(psutil.Error):
                if polls % 50 == 0:  # finding children is slow
                    family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            polls += 1
            time.sleep(0.01)
        seconds = time.perf_counter() - started
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        return Run(seconds, peak, json.load(output))


def in_own_process(function: Callable[..., Any], *arguments: Any, python: str = sys.executable) -> Run:
    """Call a function of this package, whose arguments and result are JSON."""
    module = sys.modules[function.__module__].__spec__.name
    call = f"{module}.{function.__name__}(*json.loads(sys.argv[1]))"
    code = f"import json, sys, {module}; print(json.dumps({call}))"
    return watch(python, "-c", code, json.dumps(arguments, default=str))


def command(*words: object) -> Run:
    return watch(sys.executable, "-m", "eigenfold", *words, "--json")


def timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> float:
    started = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


def best_of(repeats: int, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> float:
    return min(timed(function, *arguments, **keywords) for _ in range(repeats))


def print_machine(*packages: str) -> None:
    memory = psutil.virtual_memory().total / 2**30
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{psutil.cpu_count()} cores, {memory:.0f} GiB, Python {platform.python_version()}, {versions}\n")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(titles: Sequence[str]) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
