"""What docs/architecture.md says of the code is so."""

import ast
import doctest
import inspect
import re
import shutil
import subprocess
import sys

import pytest
import torch

import revpipe
from launching import ROOT, environment

SOURCE, PAGE = ROOT / "core/revpipe", (ROOT / "docs/architecture.md").read_text()


def imported(file):
    """The top-level parts of revpipe that a file imports, wherever in it."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = (f"{prefix}{alias.name}.".split(".") for alias in node.names)
            yield from (
                path[1] for path in paths if path[0] == "revpipe" and path[1] not in ("", "__version__")
            )


def test_imports_run_down_the_pages_table():
    table = PAGE.partition("| In `core/revpipe` |")[2].partition("\n\n")[0]
    order = [name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)", row.split("|")[1])]
    files = [file for file in SOURCE.rglob("*.py") if file.parent != SOURCE or not file.stem.startswith("__")]
    parts = {file: file.relative_to(SOURCE).parts[0].removesuffix(".py") for file in files}
    assert sorted(order) == sorted(set(parts.values()))
    for file, part in parts.items():
        assert set(imported(file)) <= set(order[order.index(part) :]), file


def test_the_files_that_the_page_names_exist():
    for path in set(re.findall(r"`((?:\w+/)+\w+\.py)`", PAGE)) - {"layers/policies/offload.py"}:
        assert (SOURCE / path).exists() or (ROOT / path).exists(), path


USE_THE_NEW_POLICY = """
import pytest, torch, revpipe
from reference import *
assert "copied" in revpipe.__file__
found = []
for activations in ("store", "offload"):
    pipe = check_step(classifier(), *batch(8), activations=activations)
    planned = pipeline(classifier(), activations=activations, memory_budget=1e9, sample=batch(8))
    assert set(planned.plan.activations) == {activations}
    alone = classifier(activations=activations)
    alone(batch(8)[0]).sum().backward()
    found.append({**gradients(pipe), **gradients(torch.nn.ModuleDict({"alone": alone}))})
assert_same_bits(*found)
check_step(classifier(), *batch(8), activations="auto", memory_budget=1e9, sample=batch(8))
revpipe.cli.main.main(["--activations=offload", "--depth=2", "--steps=2", "--out=run"])
"""


def test_the_pages_new_policy_works_in_one_file_and_one_line(tmp_path):
    copy = tmp_path / "copied/revpipe"
    shutil.copytree(SOURCE, copy)
    policy, registration = re.findall(r"```python\n(.*?)```", PAGE.partition("## Adding a policy")[2], re.S)[
        :2
    ]
    (copy / "layers/policies/offload.py").write_text(policy)
    choices = copy / "choices.py"
    choices.write_text(re.sub(r"^ACTIVATIONS = .*\n", registration, choices.read_text(), flags=re.M))
    variables = {**environment(), "PYTHONPATH": f"{copy.parent}:{ROOT / 'tests'}"}
    script = f"import revpipe.cli.main{USE_THE_NEW_POLICY}"
    subprocess.run([sys.executable, "-c", script], check=True, env=variables, cwd=tmp_path)


PUBLIC = {name: getattr(revpipe, name) for name in revpipe.__all__}
CLASSES = [name for name, item in PUBLIC.items() if inspect.isclass(item) and not issubclass(item, Exception)]


@pytest.mark.parametrize("name", CLASSES)
def test_a_public_class_documents_its_arguments_and_errors_and_its_example_runs(name):
    text = inspect.getdoc(PUBLIC[name])
    arguments, _, raises = text.partition("Args:")[2].partition("Raises:")
    assert re.findall(r"^    (\w+):", arguments, re.M) == list(inspect.signature(PUBLIC[name]).parameters)
    assert "Error" in raises
    example = doctest.DocTestParser().get_doctest(
        text, {**PUBLIC, "torch": torch, "nn": torch.nn}, name, "", 0
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
