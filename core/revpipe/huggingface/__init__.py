"""All that is particular to transformers and peft, though to no one family of models.

Neither is imported unless the user has imported it, since without that no model is theirs.

    models.py       what a transformers model knows of itself: how it starts, and how files name its tensors
    adapters.py     the same for peft
    configs.py      builds a model from its config for `revpipe plan`, and alone imports them for that
    folders.py      the files of a model's folder, and how they are replaced
    tensors.py      reads those files a tensor at a time
    loading.py      `Pipeline(weights=...)`
    saving.py       `pipe.save_pretrained`
    reversible.py   what `make_reversible` has to know of such a model, and does to it
    exports.py      adds `modeling_reversible.py` to such a model's folder, which runs it without revpipe
    generation.py   `pipe.generate`
    caches.py       a stage's keys and values

`pipelined` builds a Pipeline, and so lies above it, in `revpipe/trainer/`. Users import it from here.
"""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name != "pipelined":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("revpipe.trainer.subclass").pipelined
