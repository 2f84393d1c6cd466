"""What the runs need: the image and the data."""

from launches import corpora
from revpipe.files import source_digest

# As functions, because Snakemake would evaluate a string as an expression.
SITE = dict(
    slurm_partition=lambda wildcards: config["partition"],
    slurm_account=lambda wildcards: config["account"],
    qos=lambda wildcards: config["qos"],
    constraint=lambda wildcards: config["constraint"],
    clusters=lambda wildcards: config["clusters"],
    slurm_extra=lambda wildcards: sbatch([]),
)


rule source:
    """One file that stands for all of core/ among other rules' inputs."""
    output:
        "results/source.sha256",
    log:
        "results/logs/source.log",
    params:
        digest=source_digest(Path("core/revpipe")),
    localrule: True
    conda:
        ENVIRONMENT
    shell:
        "echo {params.digest} > {output}"


rule build_image:
    input:
        rules.source.output,
        "containers/install.sh",
        "containers/infiniband.sh",
        "containers/requirements.txt",
        "constraints.txt",
        "pyproject.toml",
        recipe="containers/{accelerator}.def",
    output:
        "containers/{accelerator,cpu|cuda|rocm}.sif",
    log:
        "results/logs/container-{accelerator}.log",
    params:
        # Apptainer reads each as CSV.
        arguments=lambda wildcards: [
            '--build-arg="{}={}"'.format(key.upper(), value.replace('"', '""'))
            for key, value in config["build_arguments"].items()
        ],
        # It takes `input`, so Snakemake does not rebuild the image when it changes.
        program=lambda wildcards, input: [*config["wrapper"], APPTAINER, "build", *config["build_options"]]
        + (["--fakeroot"] if os.geteuid() > 0 and not config["wrapper"] else []),
    resources:
        **SITE | dict(slurm_partition=lambda wildcards: config["build_partition"] or config["partition"]),
        runtime=min(120, config["time_limit"]),
        mem_mb=config["build_megabytes"] or (4000 if config["accelerator"] == "cpu" else 16000),
        cpus_per_task=2,
    conda:
        ENVIRONMENT
    shell:
        "workflow/bin/logged {log} {params.program:q} {params.arguments:q} --force {output} {input.recipe}"


# These run on the submitting machine, since compute nodes often cannot download.
rule text:
    output:
        "data/{name,language-reference|docstrings}.txt",
    log:
        "results/logs/data-{name}.log",
    localrule: True
    conda:
        ENVIRONMENT
    shell:
        "workflow/bin/logged {log} python3 -m revpipe data {wildcards.name} {output}"


use rule text as images with:
    output:
        directory("data/{name,fashion-mnist|stand-in}"),


rule download:
    output:
        "data/downloads/{file}",
    log:
        "results/logs/download-{file}.log",
    params:
        url=lambda wildcards: corpora.urls(config)[f"data/downloads/{wildcards.file}"],
    localrule: True
    conda:
        ENVIRONMENT
    shell:
        "workflow/bin/logged {log} curl --fail --location --globoff --retry 3 --no-progress-meter --output {output} --url {params.url:q}"


rule tokenise:
    input:
        lambda wildcards: corpora.text_files(config, wildcards.corpus),
    output:
        tokens="data/tokens/{corpus}.npy",
        tokenizer="data/tokens/{corpus}.tokenizer.json",
    log:
        "results/logs/tokens-{corpus}.log",
    wildcard_constraints:
        corpus="|".join(map(re.escape, config["corpora"])) or "(?!)",
    params:
        vocabulary=lambda wildcards: config["corpora"][wildcards.corpus]["vocabulary"],
    localrule: True
    conda:
        ENVIRONMENT
    shell:
        "workflow/bin/logged {log} python3 -m revpipe data --vocabulary={params.vocabulary} -- tokens {output.tokens} {input:q}"


rule cifar:
    output:
        "data/cifar-100.tar.gz",
    log:
        "results/logs/data-cifar-100.log",
    params:
        url="https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        md5="eb9058c3a382ffc7106e4002c42a8d85",
    localrule: True
    conda:
        ENVIRONMENT
    shell:
        "workflow/bin/logged {log} curl --fail --location --no-progress-meter --output {output} {params.url}\n"
        "echo '{params.md5}  {output}' | md5sum --check --quiet"
