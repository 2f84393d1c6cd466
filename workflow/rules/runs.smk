# A rule for each launch. Its outputs are the runs' summaries alone, so that Snakemake's clean-up after
# a failure leaves the checkpoints, from which the retry resumes.
for launch in project.launches.values():

    rule:
        name:
            launch.name
        input:
            project.inputs(launch),
        output:
            launch.summaries,
        log:
            f"results/{project.scale}/logs/{launch.name}.log",
        params:
            runs=project.fingerprint(launch),
        threads: project.local_threads(launch, workflow.resource_settings.cores)
        retries: project.retries(launch) if workflow.is_main_process else 0  # a retry is a new job
        resources:
            **project.resources(launch),
        run:
            start(rule, log[0])
