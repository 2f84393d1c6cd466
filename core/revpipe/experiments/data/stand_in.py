"""Generated images in the layouts of ImageNet and CIFAR, for a rehearsal where there are no real ones."""

from pathlib import Path

import numpy as np
from PIL import Image

_CLASSES, _SAMPLES, _SIDE = 4, 32, 32


def write(folder: Path) -> None:
    """Each class is a colour under noise. `folder` then serves as the data-dir of all three data sets."""
    rng, labels = np.random.default_rng(0), np.arange(_SAMPLES, dtype=np.uint8) % _CLASSES
    colours = rng.integers(192, size=(_CLASSES, 1, 1, 3))
    images = (colours[labels] + rng.integers(64, size=(_SAMPLES, _SIDE, _SIDE, 3))).astype(np.uint8)

    rows = ["ImageId,PredictionString"]
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        for place in (folder / "train" / f"class{label}", folder / "val"):
            place.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(place / f"{number}.JPEG")
        rows.append(f"{number},class{label}")
    (folder / "LOC_val_solution.csv").write_text("\n".join(rows) + "\n")

    planes = images.transpose(0, 3, 1, 2).reshape(_SAMPLES, -1)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        np.column_stack([labels, planes]).tofile(folder / f"{name}.bin")
    for name in ("train", "test"):
        np.column_stack([labels, labels, planes]).tofile(folder / f"{name}.bin")
