"""The experiments. A job is one start of the ranks, which makes one or more runs.

A job's output only marks it as done, for the reason in launches/mark.py. Parameters that take `resources` hold
the site's details, and a change to them reruns nothing.
"""

GPU = None if config["accelerator"] == "cpu" else ":".join(filter(None, ["gpu", config["gpu_type"]]))

# A training job that is too long for the time limit saves, stops and is retried.
PARTS = max((-(-job.allowed // config["time_limit"]) for _, job in runs_in("training")), default=1)
RETRIES = 0 if config["rehearse"] else config["retries"] + PARTS - 1

# A rehearsal tries the site, so it is made again when the site changes.
REHEARSED_SITE = config["rehearse"] and {key: config[key] for key in Site.model_fields}


rule train:
    input:
        IMAGE or rules.source.output,
        lambda wildcards: launch(wildcards).inputs,
        "data/stand-in" if scale.shrunk else [],
        lambda wildcards: {
            job.done
            for run, job in runs_in("training")
            if run.name in (user.labels["weights_of"] for user in launch(wildcards).runs)
        },
    output:
        touch(f"{RESULTS}/{{experiment,training}}/{{launch}}.done"),
    log:
        f"{RESULTS}/logs/{{experiment}}_{{launch}}.log",
    params:
        settings=lambda wildcards: launch(wildcards).fingerprint,
        remakes=lambda wildcards: launch(wildcards).mark.remakes,
        site=lambda wildcards: REHEARSED_SITE,
        guard="",
        variables=lambda wildcards: f"OMP_NUM_THREADS={launch(wildcards).threads}",
        on_nodes=lambda wildcards, resources: on_nodes(launch(wildcards), resources),
        container=lambda wildcards, resources: in_container(launch(wildcards)) if IMAGE else "",
        launcher=lambda wildcards, resources: launcher(launch(wildcards), resources.nodes),
        device=lambda wildcards: "cuda" if GPU and launch(wildcards).gpus else "cpu",
        resume="" if config["rehearse"] else "--resume",
        # A lone run stops in good time, since a signal would leave it only seconds to save.
        stop=lambda wildcards, resources: (
            f"${{SLURM_JOB_ID:+--time-limit={max(resources.runtime - 10, 0.8 * resources.runtime):g}}}"
            if len(launch(wildcards).runs) == 1
            else ""
        ),
        flags=lambda wildcards, resources: launch(wildcards).flags(resources.cpus_per_task),
    threads: lambda wildcards: launch(wildcards).local_threads(workflow.resource_settings.cores)
    priority: 2  # the longest jobs go first, so that the short ones can fill the cores around them
    retries: RETRIES if workflow.is_main_process else 0  # a retry is a new job
    resources:
        **SITE | dict(slurm_extra=lambda wildcards: sbatch(["--exclusive"] if launch(wildcards).timed else [])),
        runtime=lambda wildcards: min(launch(wildcards).allowed, config["time_limit"]),
        mem_mb=lambda wildcards: launch(wildcards).megabytes,
        cpus_per_task=lambda wildcards: launch(wildcards).cpus,
        nodes=lambda wildcards: launch(wildcards).nodes,
        # `gres` is for each node, where the plugin's `gpu` would be for all of them together. An emulated
        # launch uses no GPU but asks for one, since a partition of GPU nodes may refuse a job without.
        gres=lambda wildcards: GPU and f"{GPU}:{launch(wildcards).per_node if launch(wildcards).gpus else 1}",
        tasks_per_gpu=GPU and 0,
        # `mpi` stops the plugin from wrapping a job on several nodes in an srun of one task.
        mpi=lambda wildcards: "srun" if launch(wildcards).nodes > 1 else None,
        tasks=lambda wildcards: launch(wildcards).nodes,
    conda:
        ENVIRONMENT
    shell:
        "workflow/bin/logged {log} {params.guard} env {params.variables} {params.on_nodes:q} {params.container} \\\n"
        "  {params.launcher} --exp-mode={wildcards.experiment}"
        " --device={params.device} --overwrite {params.resume} {params.stop} {params.flags}"


use rule train as profile with:
    output:
        touch(f"{RESULTS}/{{experiment,profiling}}/{{launch}}.done"),
    params:
        guard="python3 workflow/bin/despite_oom.py",
        # With this threshold, the resident size follows the tensors and is measured.
        variables=lambda wildcards: f"OMP_NUM_THREADS={launch(wildcards).threads}"
        + (" MALLOC_MMAP_THRESHOLD_=16384" if launch(wildcards).resident else ""),
        resume="--resume",
        stop="",
    priority: 1
    retries: 0


use rule profile as measure_error with:
    output:
        touch(f"{RESULTS}/{{experiment,actv_err}}/{{launch}}.done"),
    params:
        guard="",
        variables=lambda wildcards: f"OMP_NUM_THREADS={launch(wildcards).threads}",
        resume="",


use rule measure_error as check_site with:
    output:
        touch(f"{RESULTS}/{{experiment,check}}/{{launch}}.done"),


rule runs:
    """All the runs, and no figure."""
    input:
        rules.source.output,
        [job.done for job in scale.launches.values()],
