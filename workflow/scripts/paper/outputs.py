"""What the rules for tidy tables, figures and tables run."""

from importlib import import_module
from pathlib import Path

import pandas as pd

from paper import formats
from paper.catalog import FIGURES, TABLES, TIDY
from paper.project import Project
from paper.tidy import Result
from revpipe import results
from revpipe.files import write_atomically


def _note(log: str, inputs: list[str]) -> None:
    Path(log).write_text("".join(f"read {path}\n" for path in inputs))


def tidy(project: Project, out: str, log: str) -> None:
    name = Path(out).stem
    found = [Result.of(run) for run in project.runs(TIDY[name])]
    _note(log, [result.run.folder for result in found])
    build = getattr(import_module(f"paper.{TIDY[name].module}"), name)
    if name == "simulated":
        rows = list(build(found, project.config["simulation"]))
    else:
        rows = [row for result in found for row in build(result)]
    frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=["run", "group", "method", "hardware"])
    frame.insert(0, "format_version", results.FORMAT_VERSION)
    write_atomically(Path(out), frame.to_csv(index=False, float_format="%.10g"))


def figure(project: Project, out: str, log: str) -> None:
    """With `compare`, the other scale's figure is drawn below."""
    from paper import style

    name = Path(out).stem
    _note(log, project.tidy_paths(FIGURES[name]))
    module, scales = (
        import_module(f"paper.figures.{name}"),
        project.shown if FIGURES[name] else project.shown[:1],
    )
    with style.canvas(Path(out), module.SIZE, len(scales)) as parts:
        for part, scale in zip(parts, scales, strict=True):
            tables = results.load(scale, tables=FIGURES[name])
            if any(table.empty for table in tables.values()):
                style.nothing(part.subplots(), "every run for this figure ran out of memory")
            else:
                module.draw(part, tables)
            if tables:
                style.provenance(part, scale, next(iter(tables.values())))


def table(project: Project, out: str, log: str) -> None:
    name = Path(out).stem
    _note(log, project.tidy_paths(TABLES[name]))
    module = import_module(f"paper.tables.{name}")
    rows = [
        {**({"Scale": scale} if len(project.shown) > 1 else {}), **row}
        for scale in project.shown
        for row in module.rows(results.load(scale, tables=TABLES[name]), project.config)
    ]
    for kind, render in formats.RENDERERS.items():
        write_atomically(Path(out).with_suffix(f".{kind}"), render(rows))
