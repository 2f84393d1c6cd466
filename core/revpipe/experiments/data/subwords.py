"""Turns text into subword tokens, with a byte-pair encoding that is fitted to that text.

So no tokenizer has to be fetched, and its vocabulary can have any size. The same files give the same tokens.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pyarrow import ArrowException, parquet
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from revpipe.errors import ConfigError
from revpipe.files import replacing, text_pieces, write_atomically

END = "<|endoftext|>"  # follows each document
_DOCUMENTS_IN_A_BATCH = 1024
_CHARACTERS_FITTED = 2**28  # the encoding is fitted to the corpus's beginning


def _batches(file: Path) -> Iterator[tuple[list[str], bool]]:
    """Yield texts, and whether each ends a document. A text file is one document."""
    if file.suffix.lower() != ".parquet":
        yield from (([piece], False) for piece in text_pieces(file))
        yield [""], True
        return
    try:
        table = parquet.ParquetFile(file)
        if "text" not in table.schema_arrow.names:
            raise ConfigError(f"{file} has no column called text, only {', '.join(table.schema_arrow.names)}")
        for batch in table.iter_batches(_DOCUMENTS_IN_A_BATCH, columns=["text"]):
            yield batch.column(0).cast("large_string").drop_null().to_pylist(), True
    except (ArrowException, OSError) as error:
        raise ConfigError(f"cannot read {file} as Parquet: {error}") from None


def _beginning(files: Sequence[Path]) -> list[str]:
    found: list[str] = []
    characters = 0
    for texts, _ in chain.from_iterable(map(_batches, files)):
        found += texts
        characters += sum(map(len, texts))
        if characters >= _CHARACTERS_FITTED:
            break
    return found


def _fitted(files: Sequence[Path], vocabulary: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_beginning(files), trainer)
    tokenizer.encode_special_tokens = True  # in a document, the letters of END are text like any other
    return tokenizer


def _write_header(stream: BinaryIO, dtype: str, length: int) -> None:
    """NumPy pads a header so that one with a greater length takes the same room."""
    stream.seek(0)
    np.lib.format.write_array_header_1_0(stream, {"descr": dtype, "fortran_order": False, "shape": (length,)})


def tokenise(files: Sequence[Path], vocabulary: int, out: Path) -> int:
    """Write the tokens into a `.npy` file, and their tokenizer beside it. Return their number."""
    tokenizer = _fitted(files, vocabulary)
    dtype, end, length = "<u2" if vocabulary <= 2**16 else "<u4", tokenizer.token_to_id(END), 0
    with replacing(out) as stream:
        _write_header(stream, dtype, length)
        for texts, are_whole in chain.from_iterable(map(_batches, files)):
            for encoding in tokenizer.encode_batch_fast(texts):
                tokens = np.array([*encoding.ids, end] if are_whole else encoding.ids, dtype)
                stream.write(tokens.data)
                length += len(tokens)
        _write_header(stream, dtype, length)
        write_atomically(out.with_suffix(".tokenizer.json"), tokenizer.to_str())
    return length
