"""Tokenised corpora and CIFAR. The CIFAR files are small ones that are generated in the published formats."""

import os
import pickle
import struct
import tarfile

import numpy as np
import pytest
import torch

from launching import TINY, rows, run_here
from revpipe import ConfigError
from revpipe.experiments.data.cifar import Cifar
from revpipe.experiments.data.tokens import Tokens, shards
from revpipe.experiments.data.walk import Skipped

IDS = np.random.default_rng(0).integers(300, size=201)


def tokens(path, kind="uint16", context=10, **options):
    return Tokens(shards(path, kind, Skipped()), context, **options)


def everything(data, split):
    indices = np.arange(data.size(split))
    return data.inputs(split, indices, None), data.targets(split, indices)


def test_tokens_are_the_same_however_they_were_saved(tmp_path):
    IDS.astype("<u2").tofile(tmp_path / "short.bin")
    IDS.astype("<u4").tofile(tmp_path / "wide.bin")
    header = struct.pack("<3i", 20240520, 1, len(IDS)).ljust(1024, b"\0")
    (tmp_path / "header.bin").write_bytes(header + IDS.astype("<u2").tobytes())
    np.save(tmp_path / "long.npy", IDS)
    np.save(tmp_path / "rows.npy", IDS.astype(">i4").reshape(3, 67))
    kinds = {"short": "uint16", "wide": "uint32"}
    found = [tokens(file, kinds.get(file.stem)) for file in tmp_path.iterdir()]
    assert len({data.digest for data in found}) == 1
    for data in found:
        (inputs, targets), (test_inputs, test_targets) = everything(data, "train"), everything(data, "test")
        assert inputs.flatten().tolist() == IDS[:180].tolist()
        assert targets.flatten().tolist() == IDS[1:181].tolist()
        assert (test_inputs[0, 0], test_targets[-1, -1]) == (IDS[180], IDS[200])
        assert data.classes == IDS.max() + 1
    np.save(tmp_path / "long.npy", np.r_[IDS[:100], 7, IDS[101:]])
    assert tokens(tmp_path / "long.npy").digest != found[0].digest


def test_a_folder_has_shards_and_held_out_files(tmp_path):
    for name, part in {
        "web_train_0": IDS[:25],
        "web_train_1": IDS[25:30],
        "x": IDS[30:41],
        "val": IDS,
    }.items():
        part.astype("<u2").tofile(tmp_path / f"{name}.bin")
    data = tokens(tmp_path)
    assert everything(data, "train")[1].tolist() == [IDS[i : i + 10].tolist() for i in (1, 11, 31)]
    assert everything(data, "test")[0].flatten().tolist() == IDS[:200].tolist()


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("t.bin", lambda file: file.write_bytes(IDS.astype("<u2").tobytes()[:-1]), "cut short"),
        ("t.bin", lambda file: file.write_bytes(b""), "is empty"),
        ("t.pt", lambda file: torch.save(torch.tensor(IDS), file), "is not a .bin or .npy file"),
        ("t.bin", os.mkfifo, "not a regular file"),
        ("t.npy", lambda file: np.save(file, IDS / 2), "tokens are integers"),
        ("t.npy", lambda file: np.save(file, np.r_[IDS, -100]), "the token -100"),
        ("t.npy", lambda file: np.save(file, IDS[:15]), "a context of 10 needs 21"),
        ("t.npy", lambda file: np.save(file, IDS[:0]), "has 0 tokens"),
        ("t.npy", lambda file: np.save(file, np.array([[1], []], object)), "no plain array"),
        ("t.npy", lambda file: (np.save(file, IDS), os.truncate(file, 500)), "cut short"),
    ],
)
def test_a_bad_corpus_is_named(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(ConfigError, match=message):
        tokens(tmp_path / name)


def test_the_type_of_bare_tokens_is_not_guessed(tmp_path):
    IDS.astype("<u2").tofile(tmp_path / "t.bin")
    with pytest.raises(ConfigError, match="pass --token-type"):
        tokens(tmp_path / "t.bin", kind=None)


def test_tokens_train_as_the_same_bytes_do_as_text(ranks, tmp_path):
    (tmp_path / "t.txt").write_text(text := "the quick brown fox " * 40)
    np.array(list(text.encode()), "<u2").tofile(tmp_path / "t.bin")
    options = {**TINY, "model": "revgpt-tiny", "context": 8, "steps": 2}
    run_here(out=tmp_path / "text", data_dir=tmp_path / "t.txt", **options)
    options |= {"out": tmp_path / "tokens", "data_dir": tmp_path / "t.bin", "dataset": "tokens"}
    options["token_type"] = "uint16"
    ranks(2).run(run_here, vocabulary=256, **options)
    assert rows(tmp_path / "tokens") == rows(tmp_path / "text")
    run_here(vocabulary=256, resume=True, **options)  # one rank finds the digest that two found
    with pytest.raises(ConfigError, match="beyond a vocabulary of 100"):
        run_here(vocabulary=100, **options)


@pytest.mark.parametrize("name", ["train.bin", "train.tokens"])
def test_tokens_are_not_taken_for_text_unasked(tmp_path, name):
    np.arange(100, 5000, dtype="<u2").tofile(tmp_path / name)
    with pytest.raises(ConfigError, match="does not look like text; pass --dataset=tokens"):
        run_here(**TINY, model="revgpt-tiny", data_dir=tmp_path / name, out=tmp_path / "run")


def python2_pickle(images, key, labels):
    """As Python 2 and its NumPy wrote them: strings are bytes, and arrays come from numpy.core."""

    def string(raw):
        return b"T" + struct.pack("<i", len(raw)) + raw

    dtype = b"cnumpy\ndtype\n" + string(b"u1") + b"K\0K\1\x87R(K\3" + string(b"|") + b"NNNK\0K\0K\0tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + string(b"b") + b"\x87R"
    array += b"(K\1K%cM\0\x0c\x86" % len(images) + dtype + b"\x89" + string(images.tobytes()) + b"tb"
    numbers = b"](" + b"".join(b"K%c" % label for label in labels.tolist()) + b"e"
    return b"\x80\2}(" + string(b"data") + array + string(key.encode()) + numbers + b"u."


def write_cifar(folder, classes, form):
    """Returns all images and labels. The last four are held out."""
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"] if classes == 10 else ["train", "test"]
    rng, key = np.random.default_rng(0), "labels" if classes == 10 else "fine_labels"
    images = rng.integers(256, size=(len(names), 4, 3072), dtype=np.uint8)
    labels = rng.integers(classes, size=(len(names), 4), dtype=np.uint8)
    folder.mkdir(parents=True)
    for name, x, y in zip(names, images, labels, strict=True):
        if form == "binary":
            np.column_stack([*[y // 5] * (classes == 100), y, x]).tofile(folder / f"{name}.bin")
        elif form == "python2":
            (folder / name).write_bytes(python2_pickle(x, key, y))
        else:
            (folder / name).write_bytes(pickle.dumps({"data": x, key: y.tolist()}, form))
    return images.reshape(-1, 3, 32, 32), labels.flatten()


@pytest.mark.parametrize("form", ["binary", "python2", 2, 5])
@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_reads_the_same_in_each_version_unpacked_or_not(tmp_path, classes, form):
    images, labels = write_cifar(folder := tmp_path / f"cifar-{classes}-files", classes, form)
    with tarfile.open(tmp_path / "download.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    for path in (folder, tmp_path, tmp_path / "download.tar.gz"):
        data = Cifar(f"cifar-{classes}", path)
        inputs, targets = map(
            torch.cat, zip(everything(data, "train"), everything(data, "test"), strict=True)
        )
        assert (targets.tolist(), data.size("test"), data.classes) == (labels.tolist(), 4, classes)
        for channel in range(3):  # normalising is linear
            pair = inputs[:, channel].flatten(), images[:, channel].flatten()
            assert np.corrcoef(*pair)[0, 1] == pytest.approx(1)


def test_the_generated_python_2_pickle_is_one_that_numpy_reads(tmp_path):
    images, _ = write_cifar(tmp_path / "c", 100, "python2")
    batch = pickle.loads((tmp_path / "c/train").read_bytes(), encoding="bytes")
    assert np.array_equal(batch[b"data"], images[:4].reshape(4, -1))


def test_cifar_is_shifted_and_flipped_by_its_key_and_trains(tmp_path):
    write_cifar(tmp_path / "c", 10, "binary")
    data = Cifar("cifar-10", tmp_path / "c")
    centre = data.inputs("train", np.array([0]), None)[0, :, 4:28, 4:28]
    views = data.inputs("train", np.zeros(20, int), [(0, number) for number in range(20)])
    places = {
        (flipped, top, left)
        for view in views
        for flipped, own in enumerate((view, view.flip(2)))
        for top in range(9)
        for left in range(9)
        if torch.equal(own[:, top : top + 24, left : left + 24], centre)
    }
    assert len(places) > 15
    assert {place[0] for place in places} == {0, 1}
    run_here(out=tmp_path / "run", dataset="CIFAR10", data_dir=tmp_path / "c", steps=1, mixup=0.5, **TINY)
    assert "test_accuracy" in rows(tmp_path / "run")[0]


def test_a_cifar_pickle_runs_no_code_and_damage_is_named(tmp_path):
    class Making:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_cifar(folder := tmp_path / "c", 10, "python2")
    whole = (file := folder / "data_batch_3").read_bytes()
    for content, message in (
        (pickle.dumps({"data": Making()}), "mkdir, which is never loaded"),
        (whole[:5000], "cannot read .*data_batch_3"),
        (pickle.dumps({"data": np.zeros((1, 3072), np.uint8), "labels": [10]}), "not those of CIFAR-10"),
        (pickle.dumps({}), "has no 'data'"),
    ):
        file.write_bytes(content)
        with pytest.raises(ConfigError, match=message):
            Cifar("cifar-10", folder)
    assert not (tmp_path / "made").exists()
    file.unlink()
    with pytest.raises(ConfigError, match="lacks CIFAR-10's data_batch_3"):
        Cifar("cifar-10", folder)
    with pytest.raises(ConfigError, match="does not hold CIFAR-100"):
        Cifar("cifar-100", folder)
