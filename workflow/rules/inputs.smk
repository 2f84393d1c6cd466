rule source:
    output:
        digest=SOURCE_DIGEST,
    log:
        "results/logs/source.log",
    params:
        digest=source_digest(Path("core/revpipe")),
    localrule: True
    run:
        Path(output.digest).write_text(f"{params.digest}\n")


rule container:
    input:
        recipe="containers/{accelerator}.def",
        contents=["containers/install.sh", "constraints.txt", "pyproject.toml", SOURCE_DIGEST],
        packages="containers/requirements.txt",
    output:
        image="containers/{accelerator}.sif",
    log:
        "results/logs/container-{accelerator}.log",
    wildcard_constraints:
        accelerator="cpu|cuda|rocm",
    params:
        arguments=project.config["build_arguments"],
    resources:
        **project.build_resources(),
    run:
        one_line_errors(commands.build_image, project, input.recipe, output.image, Path(log[0]))


rule text:
    output:
        text="data/{name}.txt",
    log:
        "results/logs/data-{name}.log",
    wildcard_constraints:
        name="language-reference|docstrings",
    localrule: True
    run:
        one_line_errors(commands.fetch, wildcards.name, output.text, Path(log[0]))


# On the submitting machine, since compute nodes often cannot download.
rule fashion_mnist:
    output:
        folder=directory("data/fashion-mnist"),
    log:
        "results/logs/data-fashion-mnist.log",
    localrule: True
    run:
        one_line_errors(commands.fetch, "fashion-mnist", output.folder, Path(log[0]))
