"""Opens a run's data: the spec's own, or the built-in data set that the settings name."""

from pathlib import Path
from typing import Any

from revpipe.choices import CIFARS, FOLDERS
from revpipe.distributed.control import ControlPlane
from revpipe.errors import ConfigError
from revpipe.experiments.data.batches import Data
from revpipe.experiments.data.cifar import Cifar
from revpipe.experiments.data.dataset import Dataset
from revpipe.experiments.data.digits import digits
from revpipe.experiments.data.fashion import fashion_mnist
from revpipe.experiments.data.pairs import Pairs
from revpipe.experiments.data.text import text
from revpipe.experiments.data.tokens import Tokens, shards
from revpipe.experiments.data.walk import Skipped
from revpipe.experiments.settings import Settings
from revpipe.log import logger
from revpipe.models.spec import ModelSpec

Listings = dict[tuple[Path, ...], Any]  # of folders of images, by the paths that the ranks were given


def opened(settings: Settings, spec: ModelSpec, control: ControlPlane, listings: Listings) -> Data:
    """Every rank calls this, and the first says what was left out. A launch's runs share `listings`."""
    path = Path(settings.data_dir) if settings.data_dir else None
    control.agree({"use of --data-dir": path is not None})
    data: Data
    with control.together():
        if spec.has_own_data:
            data = Pairs(spec.data, spec.test_data, spec.collate_fn)
        elif settings.dataset == "text":
            data = text(path, settings.context, control)
        elif settings.dataset == "tokens":
            data = _tokens(settings, path, control)
        elif settings.dataset in FOLDERS:
            data = _image_folder(settings, path, control, listings)
        else:
            data = _images(settings, path)
    if control.rank == 0:
        for message in data.skipped:
            logger.warning("revpipe: %s", message)
    return data


def _check_exists(path: Path | None) -> None:
    if path and not path.exists():
        raise ConfigError(f"data-dir {path} does not exist")


def _tokens(settings: Settings, path: Path | None, control: ControlPlane) -> Dataset:
    assert path
    skipped = Skipped()
    with control.together():
        _check_exists(path)
        files = shards(path, settings.token_type, skipped)
    control.agree({"the numbers of tokens": [len(array) for own in files.values() for _, array in own]})
    return Tokens(files, settings.context, settings.vocabulary, skipped.messages(), control)


def _images(settings: Settings, path: Path | None) -> Dataset:
    if settings.dataset == "digits":
        if path:
            raise ConfigError("the digits need no data-dir; name the data set in it with --dataset")
        return digits()
    _check_exists(path)
    if settings.dataset == "fashion-mnist":
        return fashion_mnist(path)
    assert path
    assert settings.dataset in CIFARS
    return Cifar(settings.dataset, path)


def _image_folder(
    settings: Settings, path: Path | None, control: ControlPlane, listings: Listings
) -> Dataset:
    """Of the ranks that were given one path, the first lists it for all."""
    from revpipe.experiments.data.augment import Recipe  # only these need Pillow
    from revpipe.experiments.data.folder import ImageFolder, Listing

    assert path
    paths = tuple(control.gather(path))
    if paths not in listings:
        with control.together():
            _check_exists(path)
            own = Listing.of(path) if paths.index(path) == control.rank else None
        found = {folder: control.broadcast(own, paths.index(folder)) for folder in dict.fromkeys(paths)}
        listings[paths] = found[path]
    recipe = Recipe(settings.augment_magnitude, settings.augment_operations, settings.random_erasing)
    return ImageFolder(listings[paths], settings.image_size, recipe)
