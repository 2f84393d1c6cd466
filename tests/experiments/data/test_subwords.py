"""`revpipe data tokens`."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from tokenizers import Tokenizer

from revpipe import ConfigError
from revpipe.cli import data
from revpipe.experiments.data.text import language_reference

PROSE = language_reference()[:20_000] + " Grüße, 日本 <|endoftext|> stays text.\n"


def tokenised(out, *texts, vocabulary=400):
    data.main(["tokens", str(out), *map(str, texts), f"--vocabulary={vocabulary}"])
    return np.load(out), Tokenizer.from_file(str(out.with_suffix(".tokenizer.json")))


def test_the_tokens_are_subwords_that_spell_the_text_however_it_was_saved(tmp_path):
    (tmp_path / "clean.txt").write_text(PROSE, encoding="utf-8")
    (tmp_path / "windows.txt").write_text(PROSE, encoding="utf-8-sig", newline="\r\n")
    tokens, tokenizer = tokenised(tmp_path / "clean.npy", tmp_path / "clean.txt")
    assert tokenizer.decode(tokens.tolist()) == PROSE
    assert 256 < tokens.max() < 400
    assert len(tokens) < 0.6 * len(PROSE)
    assert np.array_equal(tokenised(tmp_path / "windows.npy", tmp_path / "windows.txt")[0], tokens)


def test_the_encoding_is_fitted_to_all_of_many_small_files(tmp_path):
    files = [tmp_path / f"{number}.txt" for number in range(100)]
    for file in files:
        file.write_text("zebra" if file is files[-1] else "a")
    assert tokenised(tmp_path / "out.npy", *files)[1].token_to_id("zebra") is not None


def test_each_document_of_a_parquet_file_ends_with_one_token(tmp_path):
    documents = PROSE.split("\n\n") * 15  # more than one batch
    parquet.write_table(
        pa.table({"id": range(len(documents) + 1), "text": [*documents, None]}), tmp_path / "a.parquet"
    )
    tokens, tokenizer = tokenised(tmp_path / "a.npy", tmp_path / "a.parquet")
    ends = np.flatnonzero(tokens == tokenizer.token_to_id("<|endoftext|>"))
    assert [tokenizer.decode(own.tolist()) for own in np.split(tokens, ends + 1)[:-1]] == documents


def test_a_bad_file_is_named_and_earlier_tokens_stay(tmp_path):
    (tmp_path / "good.txt").write_text(PROSE, encoding="utf-8")
    (tmp_path / "latin.txt").write_bytes("Grüße".encode("latin-1"))
    (tmp_path / "page.parquet").write_text("<html>")
    parquet.write_table(pa.table({"content": ["a"]}), tmp_path / "other.parquet")
    before, _ = tokenised(tmp_path / "out.npy", tmp_path / "good.txt")
    causes = {
        "latin.txt": "not UTF-8",
        "page.parquet": "as Parquet",
        "other.parquet": "only content",
        "gone": "not a file",
    }
    for name, cause in causes.items():
        with pytest.raises(ConfigError, match=f"{name}.*{cause}"):
            tokenised(tmp_path / "out.npy", tmp_path / "good.txt", tmp_path / name)
    with pytest.raises(ConfigError, match=r"name the \.npy file"):
        tokenised(tmp_path / "good.txt", tmp_path / "latin.txt")
    assert np.array_equal(np.load(tmp_path / "out.npy"), before)
