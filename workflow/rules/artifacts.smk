"""From runs to tidy tables, and from those to figures and tables. workflow/artifacts.yaml says which need which."""

import json

SHARED_CODE = sorted(map(str, Path("workflow/scripts/paper").glob("*.py")))
SIMULATED = ("simulated", "projected", "bubble_simulated")


wildcard_constraints:
    table="|".join(name for name, sources in ARTIFACTS["tidy"].items() if runs_in(*sources)) or "(?!)",


rule tidy:
    input:
        lambda wildcards: {job.done for _, job in runs_in(*ARTIFACTS["tidy"][wildcards.table])},
        rules.source.output,
        expand("workflow/scripts/paper/{name}.py", name=["tidy", "replays", "projections", "bubbles", "comparisons", "rehearsal", "variants"]),
        "workflow/scripts/launches/cost.py",
        script="workflow/scripts/tidy.py",
    output:
        f"{RESULTS}/{{table}}.csv",
    log:
        f"{RESULTS}/logs/tidy_{{table}}.log",
    params:
        runs=lambda wildcards: [
            json.dumps(dict(run.labels, folder=job.folder(run), kind=run.kind, launch=job.name, alternate=job.group["alternate"]))
            for run, job in runs_in(*ARTIFACTS["tidy"][wildcards.table])
        ],
        # Snakemake would overlook a missing mark for as long as the table exists.
        done=lambda wildcards: all(os.path.exists(job.done) for _, job in runs_in(*ARTIFACTS["tidy"][wildcards.table])),
        settings=lambda wildcards: json.dumps(
            (dict.fromkeys(SIMULATED, config["simulation"]) | {"cost": scale.in_full()}).get(wildcards.table)
        ),
    localrule: True
    conda:
        ENVIRONMENT
    shell:  # the runs go through a pipe, since a command's arguments have a limit
        "workflow/bin/logged {log} python3 {input.script} {output} @<(printf '%s\\n' {params.runs:q}) --settings {params.settings:q}"


if scale.predicts_fit:

    rule predict_fit:
        """The one tidy table that comes from the planner alone."""
        input:
            rules.source.output,
            script="workflow/scripts/predict_fit.py",
        output:
            f"{RESULTS}/fit.csv",
        log:
            f"{RESULTS}/logs/predict_fit.log",
        localrule: True
        conda:
            ENVIRONMENT
        shell:
            "workflow/bin/logged {log} python3 {input.script} {output}"


rule clear_figures:
    """Every artifact waits for this, so none of another scale or of older code stays beside a new one."""
    input:
        rules.source.output,
        SHARED_CODE,
        "workflow/scripts/tidy.py",
    output:
        "figures/scale.txt",
    log:
        "results/logs/clear_figures.log",
    params:
        scales=scale.shown,
        possible=possible("figures") + possible("tables"),
        artifacts=expand("figures/{name}.pdf", name=ARTIFACTS["figures"])
        + expand("figures/{name}.{kind}", name=ARTIFACTS["tables"], kind=["tex", "csv", "md"]),
    localrule: True
    conda:
        ENVIRONMENT
    shell:
        "rm -fv {params.artifacts} > {log}; echo {params.scales} > {output}"


rule plot:
    input:
        rules.clear_figures.output,
        script="workflow/scripts/plot_{name}.py",
        tables=lambda wildcards: tidy_tables("figures", wildcards.name),
    output:
        report("figures/{name}.pdf", "../report/caption.rst", "Figures", labels={"figure": "{name}"}),
    log:
        "results/logs/figure_{name}.log",
    params:
        results=lambda wildcards: RESULTS,
    localrule: True
    conda:
        ENVIRONMENT
    shell:
        "workflow/bin/logged {log} python3 {input.script} {output} {input.tables} --results {params.results}"


rule tabulate:
    input:
        rules.clear_figures.output,
        script="workflow/scripts/tabulate_{name}.py",
        tables=lambda wildcards: tidy_tables("tables", wildcards.name),
    output:
        multiext("figures/{name}", ".tex", ".md"),
        csv=report("figures/{name}.csv", "../report/caption.rst", "Tables", labels={"table": "{name}"}),
    log:
        "results/logs/table_{name}.log",
    params:
        settings=lambda wildcards: json.dumps(config["claims"] | {"tolerances": config["tolerances"]} if wildcards.name == "claims" else {}),
    localrule: True
    conda:
        ENVIRONMENT
    shell:
        "workflow/bin/logged {log} python3 {input.script} {output.csv} {input.tables} --settings {params.settings:q}"
