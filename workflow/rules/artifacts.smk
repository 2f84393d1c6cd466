SCRIPTS = "workflow/scripts/paper"

for name in project.own_tidy_tables():

    rule:
        name:
            f"tidy_{name}"
        input:
            summaries=project.summaries(TIDY[name]),
            code=f"{SCRIPTS}/{TIDY[name].module}.py",
        output:
            table=f"results/{project.scale}/{name}.csv",
        log:
            f"results/{project.scale}/logs/tidy_{name}.log",
        params:
            settings=project.config["simulation"] if name == "simulated" else None,
        localrule: True
        run:
            make("tidy", project, output.table, log[0])


for name in project.possible(FIGURES):

    rule:
        name:
            f"figure_{name}"
        input:
            tables=project.tidy_paths(FIGURES[name]),
            code=[f"{SCRIPTS}/figures/{name}.py", f"{SCRIPTS}/style.py"]
            + [f"{SCRIPTS}/errors.py"] * name.endswith("_error"),
        output:
            figure=report(f"figures/{name}.pdf", f"../report/{name}.rst", "Figures", labels={"figure": name}),
        log:
            f"results/logs/figure_{name}.log",
        params:
            scales=project.shown if FIGURES[name] else None,
        localrule: True
        run:
            make("figure", project, output.figure, log[0])


for name in project.possible(TABLES):

    rule:
        name:
            f"table_{name}"
        input:
            tables=project.tidy_paths(TABLES[name]),
            code=[f"{SCRIPTS}/tables/{name}.py", f"{SCRIPTS}/formats.py"],
        output:
            csv=report(f"figures/{name}.csv", f"../report/{name}.rst", "Tables", labels={"table": name}),
            tex=f"figures/{name}.tex",
            md=f"figures/{name}.md",
        log:
            f"results/logs/table_{name}.log",
        params:
            scales=project.shown,
            thresholds=project.config["claims"] if name == "claims" else None,
        localrule: True
        run:
            make("table", project, output.csv, log[0])
