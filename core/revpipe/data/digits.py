"""scikit-learn's 1,797 handwritten digits of 8×8 pixels. Every fifth is held out."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from revpipe.data.dataset import Arrays, sha256
from revpipe.errors import ConfigError


def digits() -> Arrays:
    spec = find_spec("sklearn")
    if spec is None or spec.origin is None:
        raise ConfigError("the digits data set needs scikit-learn; pip install scikit-learn")
    # Importing scikit-learn would cost every rank a second, so its file is read where it lies.
    file = Path(spec.origin).parent / "datasets" / "data" / "digits.csv.gz"
    if file.exists():
        table = np.loadtxt(file, delimiter=",", dtype=np.uint8)
    else:
        from sklearn.datasets import load_digits

        table = np.column_stack(load_digits(return_X_y=True)).astype(np.uint8)
    images, labels = table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1]
    held_out = np.arange(len(table)) % 5 == 0
    return Arrays(
        {"train": (images[~held_out], labels[~held_out]), "test": (images[held_out], labels[held_out])},
        classes=10,
        digest=sha256(table.tobytes()),
        normal=(4.9, 6.0),
    )
