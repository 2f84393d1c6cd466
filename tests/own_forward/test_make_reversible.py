"""`make_reversible` puts an unchanged architecture on two exact streams."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import forwards
from families import WORDS, build, on_logits, padded
from reference import POLICIES, SCHEDULES, assert_matches, assert_same_bits, batch, gradients, pipeline
from revpipe import ConfigError, RevpipeWarning, make_reversible
from revpipe.measure.memory import peak_bytes


def on_two_streams(model, blocks):
    """The reference: a copy whose blocks take half steps in plain floats, by hooks."""
    twin, streams = copy.deepcopy(model), []
    blocks = twin.get_submodule(blocks)

    def after(block, args, output):
        x = args[0]
        other = x if block is blocks[0] else streams.pop()
        streams[:] = [x]
        total = other + ((output[0] if isinstance(output, tuple) else output) - x)
        total = (x + total) / 2 if block is blocks[-1] else total
        return (total, *output[1:]) if isinstance(output, tuple) else total

    for block in blocks:
        block.register_forward_hook(after)
    return twin


def llama(depth=5, **changes):
    return build("llama", num_hidden_layers=depth, **changes)


def expected_of(model, blocks, inputs, labels):
    twin = on_two_streams(model, blocks)
    on_logits(twin(**inputs), labels).backward()
    return gradients(twin)


BLOOM = ("BloomForCausalLM", {"hidden_size": 16, "n_layer": 3, "n_head": 4, "vocab_size": WORDS})


@pytest.mark.parametrize(("family", "blocks"), [("llama", "model.layers"), (BLOOM, "transformer.h")])
def test_on_its_own_it_is_a_module_with_the_two_streams_gradients(family, blocks):
    (inputs, labels), found = padded(), []
    expected = expected_of(build(family), blocks, inputs, labels)
    for mode in POLICIES:
        with warnings.catch_warnings(action="error", category=RevpipeWarning):
            model = make_reversible(build(family), activations=mode)
        model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
        on_logits(model(**inputs), labels).backward()
        found.append(gradients(model))
        assert_same_bits(found[0], found[-1])
    torch.testing.assert_close(found[0], expected, rtol=1e-2, atol=1e-4)


def test_it_generates_with_a_cache_as_without():
    model, prompt = make_reversible(llama()).eval(), padded()[0]["input_ids"][-2:]
    found = [model.generate(prompt, max_new_tokens=4, use_cache=cached) for cached in (True, False)]
    assert found[0].equal(found[1])
    assert found[0].equal(on_two_streams(llama(), "model.layers").generate(prompt, max_new_tokens=4))


def pipelined(dropout=0.0, **options):
    model, (inputs, labels) = llama(attention_dropout=dropout), padded()
    expected = expected_of(model, "model.layers", inputs, labels)
    pipe = pipeline(make_reversible(model), 3, loss_fn=on_logits, **options)
    for _ in range(2):
        pipe.zero_grad()
        pipe.step(inputs, labels)
    if not dropout:
        assert_matches(pipe, expected, 2e-3)
    return gradients(pipe)


def every_way():
    cuts = [pipelined(0.2, partition=[first, 8 - first]) for first in range(1, 8)]
    pipelined(activations="auto", memory_budget=1e8, sample=padded())
    return cuts, [pipelined(schedule=schedule) for schedule in SCHEDULES]


def test_in_a_pipeline_reverse_gives_the_bits_of_store(ranks):
    noisy, quiet = (pipelined(dropout, activations="store") for dropout in (0.2, 0.0))
    for expected, first, second in zip((noisy, quiet), *ranks(2).run(every_way), strict=True):
        for own, other in zip(first, second, strict=True):
            assert_same_bits(own | other, expected)


def with_a_trained_argument():
    torch.manual_seed(0)
    model, (x, y) = forwards.EarlierValue(), batch(8)
    twin = on_two_streams(model, "blocks")
    F.cross_entropy(twin(x), y).backward()
    for schedule in SCHEDULES:
        pipe = pipeline(make_reversible(copy.deepcopy(model)), schedule=schedule)
        pipe.step(x, y)
        assert_matches(pipe, gradients(twin))


def test_what_every_block_is_given_gets_its_gradient(ranks):
    ranks(2).run(with_a_trained_argument)


def peak(depth, activations):
    model = make_reversible(llama(depth, hidden_size=64, intermediate_size=128))
    tokens = torch.randint(WORDS, (16, 64))
    pipe = pipeline(model, loss_fn=on_logits, activations=activations)
    pipe.step(tokens, tokens)
    return peak_bytes(pipe.device, lambda: pipe.step(tokens, tokens))


def test_its_memory_is_flat_in_depth(ranks):
    shallow, deep, kept = (
        ranks(2).run(peak, *case) for case in ((6, "reverse"), (18, "reverse"), (18, "checkpoint"))
    )
    for rank in range(2):
        assert deep[rank] <= 1.02 * shallow[rank]
    assert kept[0] > 1.3 * deep[0]


def from_scratch(folder):
    torch.manual_seed(0)
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(llama(initializer_range=0.02).config)
    pipe = pipeline(make_reversible(model), loss_fn=lambda output, _: output.loss)
    optimizer, tokens = torch.optim.AdamW(pipe.parameters(), 1e-2), torch.arange(72).view(8, 9) % 30
    losses = []
    for _ in range(40):
        losses.append(pipe.step({"input_ids": tokens, "labels": tokens}, None).item())
        optimizer.step()
        optimizer.zero_grad()
    pipe.save_pretrained(folder)
    return losses, tokens, pipe.evaluate({"input_ids": tokens, "labels": tokens}, None)


@pytest.mark.slow
def test_it_learns_from_scratch_and_loads_again(ranks, tmp_path):
    losses, tokens, last = ranks(2).run(from_scratch, tmp_path)[0]
    assert losses[-1] < losses[0] / 4
    model = make_reversible(hf.AutoModelForCausalLM.from_pretrained(tmp_path, variant="reversible"))
    torch.testing.assert_close(model(tokens, labels=tokens).loss, last)


def test_what_two_streams_cannot_do_is_refused():
    (x, y), (inputs, labels) = batch(4), padded()
    for kind, message in (
        (forwards.ParentsResiduals, "two streams"),
        (forwards.SkipsOne, "in turn"),
        (forwards.SharesMemory, "cannot add to"),
    ):
        with pytest.raises(ConfigError, match=message):
            make_reversible(kind())(x)
        with pytest.raises(ConfigError, match=message):
            pipeline(make_reversible(kind())).step(x, y)
    with pytest.raises(ConfigError, match="hidden states"):
        pipeline(make_reversible(llama()), loss_fn=on_logits).step(inputs, labels, output_hidden_states=True)
    with pytest.raises(ConfigError, match="already"):
        make_reversible(make_reversible(llama()))
