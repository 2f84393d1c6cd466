"""A budget for all that a rank holds, and plans for a model that is too large to run here."""

import json
import re

import pytest
import torch
from torch import nn

from families import DECODER, build, own_loss
from reference import POLICIES, batch, pipeline, slow
from revpipe import ConfigError, make_reversible
from revpipe.choices import ACTIVATIONS
from revpipe.cli.main import main
from revpipe.logits.reductions import SMALLEST_CHUNK
from revpipe.measure.memory import peak_bytes
from revpipe.plan import elsewhere
from revpipe.policies.registry import reverses

CPU = torch.device("cpu")
SIZES = {**DECODER, "hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 6, "vocab_size": 1024}


def llama(policy, **changes):
    model = build(("LlamaForCausalLM", SIZES), **{"initializer_range": 0.02, **changes})
    return make_reversible(model) if policy != "auto" and reverses(policy) else model


def tokens(size=4, length=384, padded=True):
    ids = torch.randint(3, 1024, (size, length), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(length) < length - 5).long().expand(size, -1)
    return {"input_ids": ids, "labels": ids} | ({"attention_mask": mask} if padded else {})


def refusal(make):
    with pytest.raises(ConfigError, match="total_memory of 1 bytes cannot be met") as caught:
        make(1)
    return int(re.search(r"is (\d+) bytes", str(caught.value))[1]), str(caught.value)


def within_its_total(policy, tied):
    def planned(total):
        model = llama(policy, tie_word_embeddings=tied)
        return pipeline(
            model, 4, loss_fn=own_loss, activations=policy, total_memory=total, sample=(tokens(), None)
        )

    least, inputs = refusal(planned)[0], tokens()
    for total in (least, 3 * least):
        pipe = planned(total)
        optimizer = torch.optim.AdamW(pipe.parameters())

        def train(pipe=pipe, optimizer=optimizer):
            for _ in range(2):
                pipe.step(inputs, None)
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)

        weights = sum(parameter.nbytes for parameter in pipe.parameters())
        totals = pipe.mesh.gather(weights + peak_bytes(CPU, train))  # from the very first step on
        peaks = pipe.mesh.gather(peak_bytes(CPU, lambda pipe=pipe: pipe.step(inputs, None)))
        assert max(totals) <= total, f"{pipe.plan}\n{totals} of {total}"
        assert pipe.plan.predicted_total_bytes == pytest.approx(totals, rel=0.1)
        assert pipe.plan.predicted_bytes == pytest.approx(peaks, rel=0.1), f"{pipe.plan}\n{peaks}"


@pytest.mark.parametrize(
    "policy", ["nested", "reverse", *slow("auto", *sorted({*ACTIVATIONS} - {"nested", "reverse"}))]
)
def test_a_llama_stays_within_its_total_and_its_peak_is_predicted_within_a_tenth(ranks, policy):
    ranks(2).run(within_its_total, policy, tied=len(policy) % 2 == 0)


def test_the_tests_know_every_policy():
    assert sorted(POLICIES) == sorted(ACTIVATIONS)


def top_heavy():
    """Its table takes much memory and no time, so a cut by time leaves the first rank too much."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(8))
    return nn.Sequential(nn.Embedding(600, 128), *blocks)


def cuts():
    data, total = (torch.arange(8), torch.arange(8)), "2.8MiB"
    usual = pipeline(top_heavy()).plan.bounds[1]
    for sample in (data, None):
        pipe = pipeline(top_heavy(), total_memory=total, sample=sample)
        pipe.step(*data)
        assert pipe.plan.bounds[1] < usual
        assert max(pipe.plan.predicted_total_bytes) <= 2.8 * 2**20
    return refusal(lambda total: pipeline(top_heavy(), total_memory=total, sample=data))[1]


def test_the_total_moves_the_cut_and_the_error_names_what_takes_the_memory(ranks):
    assert re.search(
        r"needs about \S+ MiB for weights, gradients and optimizer state \(most in", ranks(2).run(cuts)[0]
    )
    with pytest.raises(ConfigError, match=r"about \S+ MiB for the activations of model.layers.\d as it runs"):
        pipeline(llama("nested"), 4, loss_fn=own_loss, memory_budget="1 kB", sample=(tokens(), None))


@pytest.mark.parametrize("size", ["80 gigs", "1,5GB", "", -3, True, float("nan")])
def test_a_size_that_cannot_be_read_is_refused(size):
    with pytest.raises(ConfigError, match="total_memory"):
        pipeline(top_heavy(), total_memory=size, sample=batch(8))


def planned_from_a_config(folder, capsys, *flags):
    main(["plan", f"--hf-config={folder}", "--json", "--schedule=1f1b", "--partition=even", *flags])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("policy", ["reverse", *slow("store", "checkpoint")])
def test_a_plan_from_a_config_has_the_peak_of_a_real_step(policy, tmp_path, capsys, monkeypatch):
    changes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3}
    llama("store", **changes).config.save_pretrained(tmp_path)
    monkeypatch.setitem(SMALLEST_CHUNK, "gpu", SMALLEST_CHUNK["cpu"])
    inputs = tokens(1, 2048, padded=False)
    pipe = pipeline(llama(policy, **changes), 1, loss_fn=own_loss, activations=policy)
    pipe.step(inputs, None)
    real = peak_bytes(CPU, lambda: pipe.step(inputs, None))
    flags = ["--context=2048", "--num-microbatches=1", f"--activations={policy}", "--total-memory=1GiB"]
    flags += ["--reversible"] if policy == "reverse" else []
    whole = planned_from_a_config(tmp_path, capsys, *flags)
    monkeypatch.setattr(elsewhere, "LONGEST", 1536)
    extrapolated = planned_from_a_config(tmp_path, capsys, *flags)
    for plan in (whole, extrapolated):
        assert real <= plan["predicted_bytes"][0] <= 1.1 * real
    assert "at all 2,048 tokens" in " ".join(whole["explanation"])
    assert "and 1,536 tokens, and extrapolated to 2,048" in " ".join(extrapolated["explanation"])


EIGHT_BILLION = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
EIGHT_BILLION |= {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "dtype": "bfloat16",
}


@pytest.mark.slow
def test_a_llama_of_eight_billion_weights_is_planned_on_this_machine(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(EIGHT_BILLION))
    plan = planned_from_a_config(tmp_path, capsys, "--context=32768", "--ranks=8", "--total-memory=80GiB")
    assert max(plan["predicted_total_bytes"]) <= 80 * 2**30
    state = sum(plan["predicted_total_bytes"]) - sum(plan["predicted_bytes"])
    assert state == pytest.approx(
        8.03e9 * 4 * 2, rel=0.01
    )  # the published number of weights, four times in bf16


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hf-config=./nowhere --context=64", "./nowhere does not exist"),
        ("--hf-config=. --context=64", "cannot make a causal language model of ."),
        ("--hf-config=short.json --context=2048", "position 2,047 in a table of 1,024"),
        ("--hf-config=marked.json --context=64", "UTF-8 BOM"),
        ("--hf-config=.", "needs --context"),
        ("--hf-config=. --context=64 --depth=3", "--depth does not go with --hf-config"),
        ("--lora-rank=8", "--lora-rank needs --hf-config"),
    ],
)
def test_a_bad_request_for_a_config_gives_one_line(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short = json.dumps({"model_type": "gpt2", "n_embd": 24, "n_layer": 1})
    (tmp_path / "short.json").write_text(short)
    (tmp_path / "marked.json").write_text(short, "utf-8-sig")
    with pytest.raises(SystemExit):
        main(["plan", *flags.split()])
    line = capsys.readouterr().err.splitlines()[-1]  # a progress bar may come before it
    assert message in line
