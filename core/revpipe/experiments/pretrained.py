"""Writes the Hugging Face model of a run's spec as a folder for `from_pretrained`.

A checkpoint has only weights, so the spec is imported, and builds the model with its config once more.
"""

import os
from pathlib import Path

from revpipe.distributed.control import ALONE
from revpipe.errors import ConfigError
from revpipe.experiments import sources, weights
from revpipe.experiments.parsing import settings_from
from revpipe.experiments.settings import FORMAT_VERSION
from revpipe.experiments.task import Task
from revpipe.files import read_versioned
from revpipe.huggingface.saving import can_save
from revpipe.pipeline import Pipeline


def export_folder(source: Path, out: Path, overwrite: bool, changed_spec: bool) -> bool:
    """`source` is a run or one of its checkpoints. Return False if its model is not Hugging Face's."""
    weights.check_exists(source)
    places = (source, *source.resolve().parents[:2])
    if not (file := next((place / "run.json" for place in places if (place / "run.json").is_file()), None)):
        return False
    record = read_versioned(file, FORMAT_VERSION)
    if not sources.is_spec(record["settings"]["model"]):
        return False
    try:
        task = Task(settings_from(record["settings"]), ALONE, {})
        model = task.model()
    except ConfigError as error:
        raise ConfigError(
            f"{error}. A folder needs the run's spec, so work where the run was started; for the weights "
            "alone, name a file that ends in .safetensors"
        ) from error
    if not can_save(model):
        return False
    if task.code_digest != record["identity"]["spec_code"] and not changed_spec:
        raise ConfigError(
            "the spec's file, or one that it imports, has changed since the run; if it still builds the same "
            "model, pass --changed-spec"
        )
    if not overwrite and any(out.glob("*.safetensors")):
        raise ConfigError(f"{out} holds a model; choose another folder, or --overwrite")
    spec = task.spec
    pipe = Pipeline(
        model,
        loss_fn=spec.loss_fn,
        num_microbatches=1,
        device="cpu",
        blocks=spec.blocks,
        weights=os.fspath(spec.weights) if spec.weights else None,  # for its ties and its generation config
    )
    weights.load(source, pipe)
    pipe.save_pretrained(out)
    return True
