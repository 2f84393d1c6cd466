"""scikit-learn's 1,797 handwritten digits of 8×8 pixels. Every fifth is held out."""

import numpy as np

from revpipe.experiments.data.dataset import Arrays, sha256


def digits() -> Arrays:
    from sklearn.datasets import load_digits  # slow to import

    table = np.column_stack(load_digits(return_X_y=True)).astype(np.uint8)
    images, labels = table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1]
    held_out = np.arange(len(table)) % 5 == 0
    return Arrays(
        {"train": (images[~held_out], labels[~held_out]), "test": (images[held_out], labels[held_out])},
        classes=10,
        digest=sha256(table.tobytes()),
        normal=(4.9, 6.0),
    )
