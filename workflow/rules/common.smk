from functools import reduce
from threading import Lock

from paper import commands, jobs
from paper.catalog import FIGURES, FORMATS, TABLES, TIDY
from paper.config import as_typed, overlaid, read_file
from paper.project import SOURCE_DIGEST, Project
from snakemake.settings.types import DeploymentMethod

from revpipe.errors import RevpipeError
from revpipe.files import source_digest

DRAWING = Lock()  # jobs are threads, and matplotlib's settings are global


def one_line_errors(function, *arguments):
    try:
        return function(*arguments)
    except RevpipeError as error:
        raise WorkflowError(str(error)) from None


def load_project():
    contained = DeploymentMethod.APPTAINER in workflow.deployment_settings.deployment_method
    given = workflow.config_settings
    files = map(read_file, [*CONFIG_FILES, *given.configfiles])
    merged = reduce(overlaid, [*files, as_typed(given.config, given.config_args)])
    config.clear()
    config.update(merged)
    return Project.load(config, contained)


def make(maker, *arguments):
    """Plotting libraries are imported by the jobs that draw, not by every Snakemake process."""
    with DRAWING:
        from paper import outputs

        one_line_errors(getattr(outputs, maker), *arguments)


def start(name, log):
    one_line_errors(commands.run_launch, project, project.launches[name], Path(log))


one_line_errors(jobs.check_folder)
jobs.shorten_interpreter()
jobs.shim_slurm()
project = one_line_errors(load_project)
