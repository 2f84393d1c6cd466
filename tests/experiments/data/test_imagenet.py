"""ImageNet as it is distributed, and the RevViT recipe's augmentation."""

import io
import itertools
import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat

from launching import TINY, run_here
from revpipe import ConfigError
from revpipe.experiments.data.augment import Recipe
from revpipe.experiments.data.batches import Batches
from revpipe.experiments.data.folder import ImageFolder

CPU = torch.device("cpu")
CLASSES = {
    "ILSVRC2012_val_00000001": "n02",
    "ILSVRC2012_val_00000002": "n01",
    "ILSVRC2012_val_00000003": "n02",
}


def saved(root, flat):
    rng = np.random.default_rng(0)
    for name, label in CLASSES.items():
        image = Image.fromarray(rng.integers(256, size=(40, 50, 3), dtype=np.uint8))
        for folder in (root / "train" / label, root / "val" / ("" if flat else label)):
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{name}.JPEG")
    return root


def from_kaggle(root):
    saved(root / "ILSVRC/Data/CLS-LOC", flat=True)
    rows = (f"{name},{label} 1 2 30 40 {label} 5 6 7 8 " for name, label in reversed(CLASSES.items()))
    text = "\r\n".join(["ImageId,PredictionString", *rows, "", ""])
    (root / "LOC_val_solution.csv").write_text(text, encoding="utf-8-sig", newline="")


def with_the_devkit(root):
    saved(root, flat=True)
    meta = io.BytesIO()  # its numbers are not in the folders' order, and it also lists broader categories
    synsets = np.array([(1, "n02"), (2, "n01"), (3, "n00")], [("ILSVRC2012_ID", object), ("WNID", object)])
    savemat(meta, {"synsets": synsets})
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": b"1\n2\n1\n"}
    with tarfile.open(root / "ILSVRC2012_devkit_t12.tar.gz", "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"ILSVRC2012_devkit_t12/data/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("distribute", [from_kaggle, with_the_devkit])
def test_a_flat_val_gives_the_samples_of_class_folders(tmp_path, distribute):
    distribute(tmp_path / "flat")
    flat, sorted_out = ImageFolder(tmp_path / "flat", 16), ImageFolder(saved(tmp_path / "tidy", False), 16)
    everything = np.arange(flat.size("test"))
    assert flat.targets("test", everything).tolist() == [0, 1, 1]
    assert torch.equal(
        flat.inputs("test", everything, None).normalised(CPU),
        sorted_out.inputs("test", everything, None).normalised(CPU),
    )


def test_what_a_download_lacks_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"put ILSVRC2012_devkit_t12\.tar\.gz or Kaggle's LOC_val_solution"):
        ImageFolder(saved(tmp_path, flat=True), 16)
    (tmp_path / "ILSVRC2012_devkit_t12.tar.gz").write_bytes(b"cut off")
    with pytest.raises(ConfigError, match="is damaged"):
        ImageFolder(tmp_path, 16)
    (tmp_path / "LOC_val_solution.csv").write_text("ImageId,PredictionString\nILSVRC2012_val_00000001,n02\n")
    with pytest.raises(ConfigError, match=r"00000002\.JPEG is not in the list"):
        ImageFolder(tmp_path, 16)
    for label in ("n01", "n02"):
        shutil.rmtree(tmp_path / "train" / label)
        (tmp_path / "train" / f"{label}.tar").touch()
    with pytest.raises(ConfigError, match="unpack any archives"):
        ImageFolder(tmp_path, 16)


def views(root, recipe, samples=400):
    keys = [(0, number) for number in range(samples)]
    return ImageFolder(root, 32, recipe).inputs("train", np.zeros(samples, int), keys).normalised(CPU)


def test_erasing_puts_one_rectangle_of_noise_into_its_share_of_the_images(tmp_path):
    erased = views(saved(tmp_path, False), Recipe(erasing=0.25))
    changed = erased != views(tmp_path, Recipe())
    masks = [mask for mask in changed.any(1) if mask.any()]
    assert len(masks) == pytest.approx(100, abs=25)
    for mask in masks:
        assert mask.sum() == mask.any(0).sum() * mask.any(1).sum()
        assert 0.015 < mask.float().mean() < 0.35
    assert (erased[changed].mean().item(), erased[changed].std().item()) == pytest.approx((0, 1), abs=0.05)


def test_more_and_stronger_operations_move_an_image_further(tmp_path):
    plain = views(saved(tmp_path, False), Recipe(operations=0))
    weak, usual, many = (
        (views(tmp_path, recipe) - plain).abs().flatten(1).mean(1)
        for recipe in (Recipe(2), Recipe(), Recipe(9, 5))
    )
    assert weak.mean() < usual.mean() < many.mean()
    assert (usual == 0).float().mean() == pytest.approx(1 / 4, abs=0.08)  # each draw applies half the time


def sorted_folder(root, classes, each, seed=0):
    rng = np.random.default_rng(seed)
    for split, label, number in itertools.product(("train", "val"), range(classes), range(each)):
        (root / split / str(label)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
        image.save(root / split / str(label) / f"{number}.png")
    return root


def test_a_photo_is_turned_upright_by_its_exif_orientation(tmp_path):
    upright, turned = (sorted_folder(tmp_path / name, 1, 1) for name in ("upright", "turned"))
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.open(upright / "val/0/0.png").rotate(90).save(turned / "val/0/0.png", exif=exif)
    first, second = (ImageFolder(root, 8).inputs("test", np.arange(1), None) for root in (upright, turned))
    assert torch.equal(first.images, second.images)


def test_a_few_held_out_samples_are_of_all_classes(tmp_path):
    batches = Batches(ImageFolder(sorted_folder(tmp_path, 4, 10), 8), batch_size=5, microbatches=1)
    labels = torch.cat([targets for _, (targets,) in batches.test(10)])
    assert len(labels) == 10 and labels.bincount().min() >= 2 and labels.max() == 3


def test_a_resume_on_other_images_of_the_same_names_is_refused(tmp_path):
    settings = {**TINY, "dataset": "image-folder", "image_size": 8, "steps": 1, "out": tmp_path / "run"}
    run_here(data_dir=sorted_folder(tmp_path / "data", 2, 4), **settings)
    with pytest.raises(ConfigError, match="the contents of the images have changed"):
        run_here(data_dir=sorted_folder(tmp_path / "data", 2, 4, seed=1), resume=True, **settings)


def test_the_recipe_is_refused_for_data_that_would_ignore_it(tmp_path):
    with pytest.raises(ConfigError, match="are for a folder of images"):
        run_here(out=tmp_path, random_erasing=0.25, **TINY)
