"""What docs/architecture.md says of the code is so, and the library's reference is complete."""

import ast
import doctest
import graphlib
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


FILES = {
    ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in SOURCE.rglob("*.py")
}
TREES = {module: ast.parse(file.read_text()) for module, file in FILES.items()}
PATHS_IN_PICKLES = {"revpipe.layers.modules", "revpipe.layers.reversed_list"}  # no code imports these


def imports(module):
    """All that the module imports, wherever in it."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in FILES else node.module


def part_of(module):
    return module.partition(".")[2].partition(".")[0]


def test_imports_run_down_the_pages_table():
    table = PAGE.partition("| In `core/revpipe` |")[2].partition("\n\n")[0]
    order = [name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)", row.split("|")[1])]
    modules = [module for module in FILES if part_of(module) not in ("", "__main__")]
    assert sorted(order) == sorted(set(map(part_of, modules)))
    for module in set(modules) - PATHS_IN_PICKLES:
        used = {part_of(name) for name in imports(module) if name.startswith("revpipe.")}
        assert used <= set(order[order.index(part_of(module)) :]), module


def test_no_code_uses_the_paths_that_only_stored_models_name():
    assert not users_of(*PATHS_IN_PICKLES)


def test_no_files_import_each_other_even_by_way_of_others():
    graph = {module: set(imports(module)) & FILES.keys() - {"revpipe"} for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def users_of(*packages):
    prefixes = tuple(f"{package}." for package in packages)
    return {module for module in FILES if any(f"{name}.".startswith(prefixes) for name in imports(module))}


def test_only_the_policies_know_those_that_rerun():
    classes = [
        f"revpipe.policies.{name}" for name in ("checkpoint", "selective", "nested", "offload", "rerun")
    ]
    assert set(map(part_of, users_of(*classes))) == {"policies"}


def test_only_two_packages_of_the_library_import_hugging_faces():
    users = set(map(part_of, users_of("transformers", "peft", "accelerate", "trl")))
    assert users - {"experiments", "gpu_check"} == {"huggingface", "trainer"}


def test_only_one_module_has_torchs_private_names():
    private = {
        name for kind in (torch.Tensor, torch.nn.Module(), torch, torch.autograd) for name in dir(kind)
    }
    private = {name for name in private if re.match("_[A-Za-z]", name)}
    found = {
        (module, node.attr)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    }
    assert {item for item in found if item[0] != "revpipe._torch"} == set()


def test_the_files_that_the_page_names_exist():
    for path in set(re.findall(r"`((?:\w+/)+\w+\.py)`", PAGE)) - {"policies/copied.py"}:
        assert (SOURCE / path).exists() or (ROOT / path).exists(), path


USE_THE_NEW_POLICY = """
import pytest, torch, revpipe
from reference import *
assert "copied" in revpipe.__file__
found = []
for activations in ("store", "copied"):
    pipe = check_step(classifier(), *batch(8), activations=activations)
    planned = pipeline(classifier(), activations=activations, memory_budget=1e9, sample=batch(8))
    assert set(planned.plan.activations) == {activations}
    alone = classifier(activations=activations)
    alone(batch(8)[0]).sum().backward()
    found.append({**gradients(pipe), **gradients(torch.nn.ModuleDict({"alone": alone}))})
assert_same_bits(*found)
check_step(classifier(), *batch(8), activations="auto", memory_budget=1e9, sample=batch(8))
revpipe.cli.main.main(["--activations=copied", "--depth=2", "--steps=2", "--out=run"])
"""


def test_the_pages_new_policy_works_in_one_file(tmp_path):
    copy = tmp_path / "copied/revpipe"
    shutil.copytree(SOURCE, copy)
    (copy / "policies/copied.py").write_text(re.findall(r"```python\n(.*?)```", PAGE, re.S)[0])
    choices, registry = copy / "choices.py", copy / "policies/registry.py"
    choices.write_text(choices.read_text().replace("ACTIVATIONS = (", 'ACTIVATIONS = ("copied", '))
    with registry.open("a") as file:
        file.write('from revpipe.policies.copied import Copied\nKEEPING["copied"] = Copied\n')
    variables = {**environment(), "PYTHONPATH": f"{copy.parent}:{ROOT / 'tests/support'}"}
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


FUNCTIONS = {name: item for name, item in PUBLIC.items() if not inspect.isclass(item)}


@pytest.mark.parametrize("function", [*FUNCTIONS.values(), revpipe.Pipeline.step], ids=lambda f: f.__name__)
def test_a_public_function_documents_its_arguments(function):
    arguments = inspect.getdoc(function).partition("Args:")[2].partition("Raises:")[0]
    expected = [name for name in inspect.signature(function).parameters if name != "self"]
    assert re.findall(r"^    (\w+):", arguments, re.M) == expected


def test_the_librarys_index_lists_every_public_name():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/library.md").read_text(), re.M)
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == set(revpipe.__all__)
