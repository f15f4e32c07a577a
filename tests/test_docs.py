"""The docs agree with the code."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import cj_lightning
from cj_lightning import ConfidentJoint, Corrections, NoiseReport, functional

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC_NAMES = {name: getattr(module, name) for module in (cj_lightning, functional) for name in module.__all__}
RECEIVERS = {"report": NoiseReport, "corrections": Corrections, "metric": ConfidentJoint, **PUBLIC_NAMES}


def find_calls(page):
    """Each call of a public name in a code block or code span, with its signature and whether it is in a table."""
    text = page.read_text()
    snippets = [(code, False) for code in re.findall(r"(?s)```python\n(.*?)```", text)]
    snippets += [(code, line.startswith("| `")) for line in text.splitlines() for code in re.findall("`([^`]+)`", line)]
    for code, is_in_table in snippets:
        try:
            calls = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
        except SyntaxError:
            continue
        for call in calls:
            receiver, _, name = ast.unparse(call.func).rpartition(".")
            if receiver in RECEIVERS:
                yield call, inspect.signature(getattr(RECEIVERS[receiver], name)), False
            elif not receiver and name in PUBLIC_NAMES:
                yield call, inspect.signature(PUBLIC_NAMES[name]), is_in_table and name in functional.__all__


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_calls_match_signatures(page):
    for call, signature, is_declaration in find_calls(page):
        keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        signature.bind_partial(*call.args, **keywords)
        if is_declaration:  # shows the leading parameters in order, with their defaults
            shown_names = [*map(ast.unparse, call.args), *keywords]
            assert shown_names == list(signature.parameters)[: len(shown_names)]
            for name, default in keywords.items():
                assert ast.literal_eval(default) == signature.parameters[name].default


def test_api_page_declares_every_function():
    declared_names = {call.func.id for call, _, is_declaration in find_calls(ROOT / "docs/api.md") if is_declaration}
    assert declared_names == set(functional.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", [name for name, value in PUBLIC_NAMES.items() if callable(value)])
def test_public_names_have_an_example(name):
    value = PUBLIC_NAMES[name]
    assert value is cj_lightning.LabelNoiseWarning or ">>>" in inspect.getsource(value)
