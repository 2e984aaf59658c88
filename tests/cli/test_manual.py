"""The manual's examples run, and its links lead somewhere."""

import ast
import asyncio
import re
from pathlib import Path

import pytest
import zarr

import eigenfold
import reference
from eigenfold_service.server import serving

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
COMMAND = re.compile(r"^eigenfold ((?!serve|demo)[^#\n]*)", re.MULTILINE)


def examples(name):
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", PAGES[name].read_text(), re.MULTILINE | re.DOTALL)
    return [(kind, code) for kind, code in blocks if kind == "python" or COMMAND.search(code)]


@pytest.mark.parametrize("name", [name for name in PAGES if examples(name) and name != "deployment.md"])
def test_the_examples_run(name, run):
    rows, new = reference.s_curve(1500), reference.s_curve(20, seed=1)
    zarr.create_array("rows.zarr", data=rows)
    zarr.create_array("new.zarr", data=new)
    eigenfold.fit("rows.zarr", "store", n_components=8)
    names = {"eigenfold": eigenfold, "rows": rows} | dict.fromkeys(("new_rows", "X", "more", "points"), new)
    with serving("store", listen="127.0.0.1:0") as server:
        for kind, code in examples(name):
            if kind == "sh":
                assert [line for line in COMMAND.findall(code) if run(line).code] == []
                continue
            code = code.replace("127.0.0.1:50051", server.address)
            if waiting := eval(compile(code, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
                asyncio.run(waiting)


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
