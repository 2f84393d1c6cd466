"""`pipe.generate` beside the same model's own `generate` in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from families import DECODER, FAMILIES, WORDS, build, on_logits, padded
from reference import assert_same_bits, pipeline
from revpipe import ConfigError, RankError, make_reversible

SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"], "head_dim": 4}
DECODERS = {
    **{name: FAMILIES[name] for name in ("llama", "gpt2", "mixtral")},
    "gemma3": ("Gemma3ForCausalLM", {**DECODER, **SLIDING}),
    "hybrid": ("Lfm2ForCausalLM", {**DECODER, "layer_types": ["conv", "conv", "full_attention", "conv"]}),
}
WAYS = [
    {},
    {"do_sample": True, "top_k": 20, "temperature": 1.3, "repetition_penalty": 1.2},
    {"num_beams": 3, "num_return_sequences": 2},
]


def prompts(rows=3, length=6, seed=1):
    tokens = torch.randint(3, WORDS, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(length) >= torch.arange(rows)[:, None]).long()
    return hf.BatchEncoding({"input_ids": tokens * mask, "attention_mask": mask})


def made(kind):
    if kind == "reversible":
        return make_reversible(build("llama"))
    if kind == "lora":
        model = build("llama")
        return get_peft_model(
            model, LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        )
    return build(DECODERS[kind])


def piped(model, **options):
    return pipeline(model, 2, loss_fn=on_logits, **options)


def both(pipe, twin, inputs, **options):
    options, found = {"max_new_tokens": 8, "pad_token_id": 0, **options}, []
    for generate in (lambda: pipe.generate(inputs, **options), lambda: twin.generate(**inputs, **options)):
        torch.manual_seed(5)
        found.append((generate(), torch.rand(1)))
    assert found[0][1] == found[1][1]  # it has drawn as many random numbers, on every rank
    return found[0][0], found[1][0]


def same_tokens(kind, ways=WAYS, **options):
    model = made(kind)
    twin, pipe = copy.deepcopy(model).eval(), piped(model, **options)
    for way in ways:
        ours, theirs = both(pipe, twin, prompts(), **way)
        assert ours.tolist() == theirs.tolist(), way
        assert len(theirs[:, 6:].unique()) > 1


@pytest.mark.parametrize("kind", [*DECODERS, "reversible", "lora"])
def test_greedy_sampled_and_beam_tokens_are_the_models_own_with_left_padding(ranks, kind):
    ranks(3).run(same_tokens, kind)


def test_they_are_under_any_placement_and_without_a_cache(ranks):
    same_tokens("llama", WAYS[:2])
    ranks(2).run(same_tokens, "gemma3", schedule=("interleaved", 2))
    ranks(2).run(same_tokens, "reversible", WAYS[:2], schedule=("zb-v", 2))
    ranks(2).run(same_tokens, "llama", [{"use_cache": False}])


class Collecting(hf.generation.BaseStreamer):
    def __init__(self):
        self.tokens, self.has_ended = [], False

    def put(self, value):
        self.tokens += value.flatten().tolist()

    def end(self):
        self.has_ended = True


def with_options():
    model = made("llama")
    twin, pipe, one = copy.deepcopy(model).eval(), piped(model), prompts(1)
    free = twin.generate(**one, max_new_tokens=8)[0]
    streamer = Collecting()
    stopped = pipe.generate(
        one if pipe.is_first else None, max_new_tokens=8, eos_token_id=free[9], streamer=streamer
    )
    assert stopped[0].tolist() == free[: free.tolist().index(free[9], 6) + 1].tolist()
    assert (streamer.tokens, streamer.has_ended) == (
        (stopped[0].tolist(), True) if pipe.is_first else ([], False)
    )

    wanted = {"return_dict_in_generate": True, "output_scores": True, "output_hidden_states": True}
    ours, theirs = both(pipe, twin, prompts(), **wanted)
    torch.testing.assert_close((ours.scores, ours.hidden_states), (theirs.scores, theirs.hidden_states))
    assert ours.cache is None
    config = hf.GenerationConfig(do_sample=True, top_p=0.9)
    for options in (
        {"prompt_lookup_num_tokens": 3},
        {"prefill_chunk_size": 4},
        {"generation_config": config},
    ):
        assert torch.equal(*both(pipe, twin, {"input_ids": one.input_ids.repeat(1, 2)}, **options)), options
    assert pipe.generate(**one, max_new_tokens=8)[0].equal(free)
    listed = pipe.generate([one.input_ids, prompts()], max_new_tokens=3)
    assert listed[0].equal(free[None, :9]) and listed[1].equal(twin.generate(**prompts(), max_new_tokens=3))


def test_stopping_rules_streamers_and_further_outputs_are_transformers_own(ranks):
    ranks(2).run(with_options)


def on_replicas(stages):
    model = made("llama")
    twin, pipe = copy.deepcopy(model).eval(), piped(model, data_parallel=dist.get_world_size() // stages)
    inputs, options = prompts(2 + pipe.replica, seed=pipe.replica), {"max_new_tokens": 3 + 4 * pipe.replica}
    assert pipe.generate(inputs, **options).equal(twin.generate(**inputs, **options))


def test_each_replica_generates_from_its_own_prompts_for_as_long_as_it_needs(ranks):
    ranks(4).run(on_replicas, 2)


def trained(kind, samples):
    torch.manual_seed(0)
    model = build("llama", attention_dropout=0.2)
    pipe = piped(make_reversible(model) if kind == "reversible" else model)
    optimizer, losses = torch.optim.AdamW(pipe.parameters(), lr=0.01), []
    for step in range(3):
        if samples:
            pipe.generate(prompts(), max_new_tokens=4, do_sample=True)
        losses.append(pipe.step(*padded(seed=step)))
        if samples:  # with the gradients there, too
            pipe.generate(prompts(), max_new_tokens=2)
        optimizer.step()
        optimizer.zero_grad()
    assert model.training
    return {**pipe.state_dict(), "losses": torch.stack(losses)}


@pytest.mark.parametrize("kind", ["ordinary", "reversible"])
def test_training_keeps_its_bits_if_it_is_sampled_between_steps(ranks, kind):
    for plain, sampled in zip(
        *(ranks(2).run(trained, kind, samples) for samples in (False, True)), strict=True
    ):
        assert_same_bits(plain, sampled)


def cost_of_four_tokens(kind, length):
    pipe, found = piped(made(kind)), []
    for tokens in (2, 6):
        sent = pipe.bytes_sent
        with FlopCounterMode(display=False) as counter:
            pipe.generate(prompts(1, length), min_new_tokens=tokens, max_new_tokens=tokens)
        counts = counter.get_flop_counts().get("Global", {})
        found.append((pipe.bytes_sent - sent, counts.get(torch.ops.aten.mm, 0)))
    return [later - earlier for earlier, later in zip(*found, strict=True)]


@pytest.mark.parametrize("kind", ["llama", "reversible"])
def test_a_tokens_traffic_and_matrix_products_do_not_grow_with_the_prefix(ranks, kind):
    short, long = (ranks(2).run(cost_of_four_tokens, kind, length) for length in (4, 200))
    assert short == long
    assert all(sent and products for sent, products in short)


def small_streams():
    model = make_reversible(build("llama", initializer_range=1e-3))
    floats = make_reversible(build("llama", initializer_range=1e-3), stream="fp64").eval()
    pipe = piped(model)
    ours, theirs = both(pipe, floats, prompts(), return_dict_in_generate=True, output_logits=True)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=2e-6)
    assert set(pipe.fraction_bits.values()) == {16}


def test_a_grid_that_does_not_suit_the_prompt_is_moved_for_a_while(ranks):
    ranks(2).run(small_streams)


class Nano(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, tokens):
        x = self.table(tokens).cumsum(1)
        for block in self.blocks:
            x = x + block(x).sin()
        return self.head(x)

    def generate(self, tokens, count):
        for _ in range(count):
            tokens = torch.cat([tokens, self(tokens)[:, -1].softmax(-1).multinomial(1)], 1)
        return tokens


def own_generate():
    torch.manual_seed(0)
    model = Nano()
    twin, pipe, found = copy.deepcopy(model), pipeline(model, 2), []
    for owner in (pipe, twin):
        torch.manual_seed(1)
        found.append(owner.generate(prompts().input_ids, count=5))
    assert torch.equal(*found)


def test_a_model_that_is_not_hugging_faces_may_have_a_generate_too(ranks):
    ranks(2).run(own_generate)


def refusals():
    pipe = piped(made("llama"))
    for options, cause in (
        ({"cache_implementation": "static"}, "cache_implementation"),
        (
            {"generation_config": hf.GenerationConfig(cache_implementation="offloaded")},
            "cache_implementation",
        ),
        ({"cache": hf.DynamicCache()}, "no cache"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"streamer": None if pipe.is_first else Collecting()}, "pass the streamer there"),
    ):
        with pytest.raises(ConfigError, match=cause):
            pipe.generate(prompts(), **options)
    for inputs in ("Once upon", ["Once upon"], {"input_ids": [[3, 4]]}):
        with pytest.raises(ConfigError, match="return_tensors"):
            pipe.generate(inputs)
    with pytest.raises(ValueError if pipe.is_first else RankError, match="max_new_tokns"):
        pipe.generate(prompts(), max_new_tokns=3)
    assert pipe.generate(prompts(), max_new_tokens=2).shape == (3, 8)  # it is still in order

    prompted = get_peft_model(build("llama"), PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2))
    t5 = hf.T5ForConditionalGeneration(hf.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=2, vocab_size=WORDS))
    for other, cause in (
        (piped(build("bert")), "has no generate"),
        (piped(prompted, blocks="base_model.model.layers"), "prompt learning"),
        (piped(t5, blocks=["encoder.block", "decoder.block"]), "encoder-decoder"),
    ):
        with pytest.raises(ConfigError, match=cause):
            other.generate(prompts())

    prying = made("llama")
    prying.model.layers[3].register_forward_pre_hook(
        lambda block, args, kwargs: (kwargs["cache"].get_seq_length(0) and None) or None, with_kwargs=True
    )
    with pytest.raises(ConfigError, match="two ranks use layer 0"):
        piped(prying).generate(prompts(), max_new_tokens=2)


def test_what_it_cannot_do_is_refused_on_every_rank(ranks):
    ranks(2).run(refusals)
