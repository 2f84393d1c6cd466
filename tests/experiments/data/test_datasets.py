"""Data sets, as they are found in the wild."""

import functools
import gzip
import http.server
import os
import struct
import subprocess
import sys
import textwrap
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from launching import TINY, flags, rows, run_here, torchrun
from revpipe import ConfigError
from revpipe.distributed.mesh import Mesh
from revpipe.experiments.data import fashion
from revpipe.experiments.data.batches import Batches
from revpipe.experiments.data.dataset import sha256
from revpipe.experiments.data.digits import digits
from revpipe.experiments.data.folder import ImageFolder
from revpipe.experiments.data.text import text
from revpipe.experiments.parsing import settings_from

CPU = torch.device("cpu")


def test_the_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    images, labels = digits().samples["test"]
    assert np.array_equal(images[:, 0], load_digits().images[::5])
    assert np.array_equal(labels, load_digits().target[::5])


def test_replicas_see_each_sample_once_an_epoch_and_a_batch_depends_only_on_its_number(tmp_path):
    (tmp_path / "t.txt").write_bytes(bytes(range(32, 127)))
    data = text(tmp_path / "t.txt", 1)  # each sample is its own byte: 85 to train on
    shares = [list(Batches(data, 17, 2, replica=r, replicas=3).training(range(10))) for r in range(3)]
    epochs = [
        torch.cat([x for own in shares for xs, _ in own[e : e + 5] for x in xs]).flatten() for e in (0, 5)
    ]
    assert sorted(epochs[0].tolist()) == sorted(epochs[1].tolist()) == list(range(32, 117))
    assert not torch.equal(*epochs)
    later = next(Batches(data, 17, 2, replica=1, replicas=3).training(range(7, 8)))
    torch.testing.assert_close(later, shares[1][7])


def test_text_is_the_same_however_it_was_saved(tmp_path):
    content, digests = "Grüße aus Köln\nzweite Zeile\n" * 9, set()
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        (tmp_path / "t.txt").write_text(content, encoding, newline=newline)
        digests.add(text(tmp_path / "t.txt", 8).digest)
    assert digests == {sha256(content.encode())}
    (tmp_path / "._t.txt").write_bytes(b"\0\5\x16\7\xff")  # as macOS leaves beside a file
    assert text(tmp_path, 8).digest in digests
    with pytest.raises(ConfigError, match="a context of 999 needs"):
        text(tmp_path / "t.txt", 999)
    for encoding in ("latin-1", "utf-16"):
        (tmp_path / "t.txt").write_text(content, encoding)
        with pytest.raises(ConfigError, match=r"t\.txt is not UTF-8"):
            text(tmp_path / "t.txt", 8)


@pytest.fixture
def mirror(tmp_path):
    """A local server with a tiny Fashion-MNIST of our own making."""
    served, digests = tmp_path / "served", {}
    served.mkdir()
    for name in fashion.DIGESTS:
        array = np.arange(3, dtype=np.uint8) if "labels" in name else np.full((3, 28, 28), 73, np.uint8)
        raw = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        (served / f"{name}.gz").write_bytes(gzip.compress(raw))
        digests[name] = sha256(raw)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", digests
        server.shutdown()


def test_fashion_mnist_is_downloaded_checked_and_read(mirror, tmp_path):
    url, digests = mirror
    with pytest.raises(ConfigError, match="expected SHA-256"):
        fashion.download(tmp_path / "cache", url)
    assert not list((tmp_path / "cache").iterdir())
    with pytest.raises(ConfigError, match="cannot download"):
        fashion.download(tmp_path / "cache", f"{url}/gone", digests)
    fashion.download(tmp_path / "cache", url, digests)
    data = fashion.fashion_mnist(tmp_path / "cache")
    assert (data.shape, data.targets("test", np.arange(3)).tolist()) == ((1, 28, 28), [0, 1, 2])
    file = tmp_path / "cache" / "train-images-idx3-ubyte.gz"
    file.write_bytes(file.read_bytes()[:30])
    with pytest.raises(ConfigError, match=f"{file.name} is damaged"):
        fashion.fashion_mnist(tmp_path / "cache")


@pytest.mark.skipif(not fashion.DEBIAN.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_fashion_mnist_has_the_digests_that_a_download_must_have():
    for name, digest in fashion.DIGESTS.items():
        assert sha256(gzip.decompress((fashion.DEBIAN / f"{name}.gz").read_bytes())) == digest
    assert fashion.fashion_mnist(None).size("train") == 60_000


@pytest.fixture
def images(tmp_path):
    root = tmp_path / "it's a földer"
    kinds = [
        ("a.JPEG", "RGB", "JPEG"),
        ("grey.jpg", "L", "JPEG"),
        ("cmyk.JPEG", "CMYK", "JPEG"),
        ("png.JPEG", "RGBA", "PNG"),
    ]
    for split in ("train", "val"):
        for name, grey in (("dark", 40), ("light", 200)):
            (root / split / name).mkdir(parents=True)
            (root / split / name / "._junk.JPEG").write_text("from macOS")
            for index, (file, mode, form) in enumerate(kinds):
                Image.new("RGB", (30 + 150 * index, 90), (grey,) * 3).convert(mode).save(
                    root / split / name / file, form
                )
    return root


def test_every_kind_of_imagenet_file_decodes_to_the_same_colour(images):
    data = ImageFolder(images, 224)
    pixels = data.inputs("test", np.arange(8), None).normalised(CPU)
    assert pixels.shape == (8, 3, 224, 224)
    assert data.targets("test", np.arange(8)).tolist() == [0] * 4 + [1] * 4
    red = pixels[:, 0].mean((1, 2)) * 58.395 + 123.675
    assert red.tolist() == pytest.approx([40] * 4 + [200] * 4, abs=2)


@pytest.mark.slow
def test_the_imagenet_recipe_gives_the_same_bits_with_workers_and_on_two_ranks(images, tmp_path):
    recipe = {
        "mixup": 0.8,
        "cutmix": 1,
        "label_smoothing": 0.1,
        "drop_path": 0.1,
        "dataset": "imagenet",
        "steps": 4,
    }
    options = {**TINY, **recipe, "patch": 16, "data_dir": images}
    run_here(out=tmp_path / "plain", workers=0, **options)
    torchrun(2, "-m", "revpipe", *flags({**options, "out": tmp_path / "workers", "workers": 2}))
    assert rows(tmp_path / "workers") == rows(tmp_path / "plain")


def test_a_damaged_image_is_named_and_only_by_ranks_that_need_images(images):
    file = images / "train" / "dark" / "a.JPEG"
    file.write_bytes(file.read_bytes()[:-200])
    data = ImageFolder(images, 32)
    assert next(Batches(data, 8, 2, with_inputs=False).training(range(1)))[0] is None
    for workers in (0, 1):
        with pytest.raises(ConfigError, match=r"^cannot decode the image .*dark/a\.JPEG"):
            next(Batches(data, 8, 2, workers=workers).training(range(1)))


def test_workers_outlive_a_sigterm_from_outside_but_not_their_rank(images):
    script = f"""
        import multiprocessing, pathlib, subprocess
        from revpipe.experiments.data.batches import Batches
        from revpipe.experiments.data.folder import ImageFolder

        shares = Batches(ImageFolder(pathlib.Path({str(images)!r}), 32), 4, 2, workers=1).training(range(99))
        next(shares)
        [worker] = multiprocessing.active_children()
        subprocess.run(f"kill -TERM {{worker.pid}}; kill -USR1 {{worker.pid}}", shell=True, check=True)
        for _ in range(10):
            next(shares)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=60)


@pytest.mark.parametrize("blend", [{"mixup": 1.0}, {"cutmix": 1.0}])
def test_soft_labels_tell_each_images_share(images, blend):
    for inputs, targets in Batches(ImageFolder(images, 32), 8, 1, **blend).training(range(5)):
        light = (inputs[0][:, 0].mean((1, 2)) * 58.395 + 123.675 - 40) / 160
        torch.testing.assert_close(light, targets[0][:, 1], atol=0.02, rtol=0)


def test_every_image_is_found_and_the_rest_is_counted(images):
    grey, dark = Image.new("L", (8, 8), 40), images / "train/dark"
    (dark / "shoot/day 2").mkdir(parents=True)
    (images / "train/lost+found").mkdir()
    (images / "more").mkdir()
    (dark / "linked").symlink_to(images / "more")
    (dark / "shoot/circle").symlink_to(dark)
    for name, form in (
        ("shoot/day 2/3.png", "PNG"),
        ("b.jfif", "JPEG"),
        ("bare", "PNG"),
        ("linked/c.tga", "TGA"),
    ):
        grey.save(dark / name, form)
    deep = np.full((8, 8), 40 * 257, np.uint16)
    Image.fromarray(deep).save(dark / "deep.png")
    (dark / "deep.pgm").write_bytes(b"P5 8 8 65535\n" + deep.astype(">u2").tobytes())
    Image.fromarray(np.full((8, 8), 40 / 255, np.float32)).save(dark / "floats.tif")
    grey.save(dark / "figure.eps")
    for name in ("dark/Thumbs.db", "dark/notes.txt", "labels.csv"):
        (images / "train" / name).write_text("no image")

    data = ImageFolder(images, 8)
    everything = np.arange(data.size("train"))
    assert (data.classes, data.targets("train", everything).tolist()) == (2, [0] * 11 + [1] * 4)
    red = data.inputs("train", everything, None).normalised(CPU)[:, 0].mean((1, 2)) * 58.395 + 123.675
    assert red.tolist() == pytest.approx([40] * 11 + [200] * 4, abs=2)
    assert sorted(message.partition(",")[0] for message in data.skipped) == [
        "skipped 1 file(s) outside the class folders",
        "skipped 1 folder(s) without images",
        "skipped 1 link(s) that lead in a circle",
        "skipped 3 file(s) that are no images",
    ]
    Image.fromarray(np.full((8, 8), -3, np.float32)).save(dark / "floats.tif")
    with pytest.raises(ConfigError, match=r"floats\.tif: its values run from -3"):
        data.inputs("train", everything, None).normalised(CPU)


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (np.float32([[-0.002, 1.001]]), [0, 255]),
        (np.float32([[0.5, 200.5]]), [0, 200]),
        (np.uint8([[[0, 0, 0, 255], [0, 0, 0, 0]]]), [0, 255]),  # black on a clear ground
        (np.uint8([[[9, 9, 9, 255], [70, 70, 70, 0]]]), [9, 70]),
    ],
)
def test_floats_and_drawings_keep_their_contrast(tmp_path, pixels, expected):
    for split in ("train", "val"):
        (tmp_path / split / "a").mkdir(parents=True)
        Image.fromarray(pixels.repeat(16, 0).repeat(8, 1)).save(tmp_path / split / "a/1.tif")
    red = (
        ImageFolder(tmp_path, 16).inputs("test", np.arange(1), None).normalised(CPU)[0, 0] * 58.395 + 123.675
    )
    assert red[8, [1, -2]].tolist() == pytest.approx(expected, abs=1)


def test_text_in_linked_folders_is_read_and_other_files_are_counted(tmp_path, capsys):
    for name in ("corpus/a.txt", "corpus/cover.png", "elsewhere/b.TXT", "elsewhere/deeper/c.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name * 9)
    (tmp_path / "corpus/more").symlink_to(tmp_path / "elsewhere")
    expected = "\n".join(name * 9 for name in ("corpus/a.txt", "elsewhere/b.TXT", "elsewhere/deeper/c.txt"))
    assert text(tmp_path / "corpus", 8).digest == sha256(expected.encode())
    run_here(out=tmp_path / "run", model="gpt-tiny", data_dir=tmp_path / "corpus", context=8, steps=1, **TINY)
    assert "skipped 1 file(s) that are not .txt, such as" in capsys.readouterr().err


def mapped(file):
    control = Mesh(1, torch.device("cpu"), 60).control
    tracemalloc.start()
    data = text(file, 64, control)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    windows = data.samples["train"][0]
    return peak, str(windows.filename), bytes(windows[-1]), data.size("train") + data.size("test")


def test_a_text_is_read_once_so_it_may_be_a_pipe_or_change_later(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=("abcd" * 9,), daemon=True).start()
    (tmp_path / "t.txt").write_text("abcd" * 9)
    for data in [text(pipe, 4), text(tmp_path / "t.txt", 4)]:
        (tmp_path / "t.txt").write_text("z")
        assert bytes(data.samples["train"][0][-1]) == b"abcd"


def test_a_corpus_is_mapped_once_for_all_ranks(ranks, tmp_path):
    line, file = "A line of 64 bytes, with an emoji: 🙂".ljust(60, ".") + "\n", tmp_path / "t.txt"
    file.write_text(line * 2**20, "utf-8", newline="\r\n")
    first, second = ranks(2).run(mapped, file)
    assert first[1:] == second[1:]
    assert first[2:] == (line.encode(), 2**20 - 1)
    assert max(first[0], second[0]) < 2**26 / 3
    assert not os.path.exists(first[1])


def listed(images, out):
    from unittest import mock

    from revpipe.experiments.data.folder import Listing
    from revpipe.experiments.launch import run_all

    options = {**TINY, "patch": 16, "dataset": "imagenet", "data_dir": images, "steps": 1, "workers": 0}
    runs = [settings_from({**options, "out": out / str(seed), "seed": seed}).resolved(2) for seed in (0, 1)]
    with mock.patch.object(Listing, "of", wraps=Listing.of) as listing:
        run_all(runs, Mesh(1, CPU, 60))
    return listing.call_count


def test_one_rank_lists_a_folder_once_for_all_ranks_and_runs(ranks, images, tmp_path):
    assert ranks(2).run(listed, images, tmp_path) == [1, 0]
