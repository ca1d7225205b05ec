"""Every public name is on the API page, with a full docstring whose example runs."""

import doctest
import inspect
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from pages import ROOT

import pp_bandits as pb

TOP = {name: getattr(pb, name) for name in pb.__all__}
PUBLIC = TOP | {
    f"{name}.{member}": getattr(module, member)
    for name, module in TOP.items()
    if inspect.ismodule(module)
    for member in module.__all__
}
TARGET = ["constrain", "draw_prior", "log_density", "log_likelihood", "log_prior", "values"]
BLOCK = ["derivatives", "fitted"]


def own_methods(kind):
    """Those that it does not take over, with their documentation, from a public base."""
    bases = [
        b for b in kind.__mro__[1:] if b in PUBLIC.values() or "pp_bandits" not in b.__module__
    ]
    names = TARGET if kind is pb.Target else set(dir(kind)) - {n for b in bases for n in dir(b)}
    names = BLOCK if kind is pb.Block else names
    return [name for name in names if name[0] != "_" and inspect.isroutine(getattr(kind, name))]


METHODS = {
    f"{name}.{member}": getattr(kind, member)
    for name, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for member in own_methods(kind)
}
DOCUMENTED = PUBLIC | METHODS
EXAMPLES = [name for name, value in DOCUMENTED.items() if ">>>" in (value.__doc__ or "")]


def undocumented_arguments(value):
    """The arguments that have no entry of their own under `Args:`."""
    function = value.__init__ if inspect.isclass(value) else value
    # The library alone makes a Target or a Block, and a Belief is a protocol.
    if value in (pb.Target, pb.Block, pb.Belief) or not hasattr(function, "__code__"):
        return set()
    section = re.search(r"^Args:\n((?: +.*\n?)+)", inspect.getdoc(value), re.MULTILINE)
    entries = re.findall(r"^    \**(\w+):", section[1], re.MULTILINE) if section else ()
    return set(inspect.signature(function).parameters) - {"self", *entries}


def test_every_public_name_is_on_the_api_page():
    """A module's entry stands for all of its `__all__`."""
    listed = re.findall(r"^::: pp_bandits\.(.*)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == pb.__all__


def test_every_public_name_has_a_docstring_that_gives_each_argument():
    # A dataclass without a docstring is given its signature as one.
    texts = {name: value.__doc__ or "" for name, value in PUBLIC.items()}
    assert not [name for name, text in texts.items() if re.fullmatch(r"(\w+\(.*\))?", text)]
    missing = {name: undocumented_arguments(value) for name, value in DOCUMENTED.items()}
    assert not {name: arguments for name, arguments in missing.items() if arguments}


def test_a_missing_argument_would_be_noticed():
    def function(x, steps):
        """Take some steps.

        Args:
            x: The start.
        """

    assert undocumented_arguments(function) == {"steps"}


def test_the_main_names_have_examples():
    main = "simulate sweep fit compare replay estimate Agent Bayes Trial Policy Inference"
    assert set(main.split()) <= set(EXAMPLES)


@pytest.mark.long
@pytest.mark.parametrize("name", EXAMPLES)
def test_docstring_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imported = {"pb": pb, "np": np, "pd": pd, "jax": jax, "jnp": jnp, "numpyro": numpyro}
    text = DOCUMENTED[name].__doc__
    test = doctest.DocTestParser().get_doctest(text, imported | {"__name__": "doc"}, name, None, 0)
    assert any(example.want for example in test.examples), "an example must show a result"
    assert not doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test).failed


@pytest.mark.long
def test_the_built_page_shows_every_public_name(tmp_path):
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    html = (tmp_path / "docs" / "api.html").read_text()
    assert set(PUBLIC) <= set(re.findall(r'id="pp_bandits\.([\w.]+)"', html))
