"""The built-in data sets' names. No torch here, so that they are checked before anything loads."""

import re

from revpipe.choices import choose

FOLDERS = ("imagenet", "image-folder")
CIFARS = ("cifar-10", "cifar-100")
TEXTS = ("text", "tokens")
DATASETS = ("digits", "fashion-mnist", *CIFARS, *FOLDERS, *TEXTS)
NEED_A_PATH = (*FOLDERS, *CIFARS, "tokens")
TOKEN_TYPES = ("uint8", "uint16", "uint32", "int32", "int64")


def dataset_named(what: str, value: object) -> str:
    return choose(what, re.sub(r"(?i)cifar ?(?=\d)", "cifar-", str(value)), DATASETS)
