"""A corpus is fetched and tokenised by rules, unless the site has tokens of its own."""

import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pyarrow as pa
import pytest
from pyarrow import parquet

from checkout import Checkout, needs
from projects import project
from revpipe import ConfigError
from revpipe.experiments.data.text import language_reference


def language_runs(**site):
    launches = project(accelerator="cuda", **site).launches.values()
    return [run.settings for launch in launches for run in launch.runs if run.labels["group"] == "language"]


@pytest.mark.parametrize(("scale", "corpus"), [("gpu", "fineweb-edu-small"), ("paper", "fineweb-edu")])
def test_the_gpu_scales_read_the_public_corpus_or_the_sites_tokens(scale, corpus):
    assert {(run.data_dir, run.vocabulary) for run in language_runs(scale=scale)} == {
        (f"data/tokens/{corpus}.npy", 32768)
    }
    own = language_runs(scale=scale, tokens_dir="/data/mine", token_type="uint32")
    assert {(run.data_dir, run.token_type, run.vocabulary) for run in own} == {("/data/mine", "uint32", None)}


def test_a_misspelt_corpus_is_refused():
    with pytest.raises(ConfigError, match="docstrings"):
        project({"settings": {"model": "llama-tiny", "corpus": "docstring"}})


@pytest.mark.slow
@needs("curl")
def test_a_corpus_is_downloaded_tokenised_and_trained_on_once(tmp_path):
    (served := tmp_path / "served").mkdir()
    parquet.write_table(
        pa.table({"text": language_reference()[:50_000].split("\n\n")}), served / "it's[1].parquet"
    )
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        corpus = {
            "texts": f"http://127.0.0.1:{server.server_port}/it's[1].parquet?a=1&b=$(c)",
            "vocabulary": 300,
        }
        settings = {
            "model": "revllama-tiny",
            "corpus": "mine",
            "depth": 1,
            "context": 8,
            "steps": 2,
            "eval_samples": 4,
        }
        changes = {
            "corpora": {"mine": corpus},
            "scales": {"quick": {"training": {"a": {"settings": settings}}}},
        }
        checkout = Checkout(tmp_path / "project")
        checkout.edit("config.yaml", lambda config: config.update(changes))
        checkout.snakemake("runs")
        server.shutdown()
    record = json.loads((checkout.path / "results/quick/training/a/run.json").read_text())
    assert record["data"]["classes"] == 300
    assert not checkout.pending("runs")
