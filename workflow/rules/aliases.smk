"""Other names for targets: a run's summary, and a run, a launch, a tidy table, a figure or a table by its name."""

ALIASES = {
    "fashion_mnist": "data/fashion-mnist",
    **{re.sub(r"\W", "_", f"{r.experiment}_{r.name}"): job.done for job in scale.launches.values() for r in job.runs},
    **{job.name: job.done for job in scale.launches.values()},
    **{f"{job.folder(run)}/summary.json": job.done for job in scale.launches.values() for run in job.runs},
    **{f"tidy_{name}": f"{RESULTS}/{name}.csv" for name in ARTIFACTS["tidy"]},
    **{f"figure_{name}": f"figures/{name}.pdf" for name in ARTIFACTS["figures"]},
    **{f"table_{name}": f"figures/{name}.csv" for name in ARTIFACTS["tables"]},
}

# Only those that are asked for become rules.
for alias in ALIASES.keys() & sys.argv:
    if {"-f", "--force", "-R", "--forcerun"} & {*sys.argv}:
        raise WorkflowError(f"to force a job, name its file: {ALIASES[alias]} in place of {alias}")

    rule:
        name:
            alias
        input:
            ALIASES[alias],
