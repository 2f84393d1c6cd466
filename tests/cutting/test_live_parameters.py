"""The caller's parameters are the ones that train, and a rank has no stale values of the others."""

import copy
import pickle
import sys
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim.swa_utils import AveragedModel

import families
from reference import (
    CLASSES,
    WIDTH,
    Apply,
    assert_matches,
    batch,
    check_step,
    classifier,
    gradients,
    pipeline,
    plain_forward,
    reference,
    sequence,
)
from revpipe import ConfigError, StreamError, add_loss, load_checkpoint, save_checkpoint

ABSENT = r"rank \d has only its own layers.*pipe.predict.*full_state_dict"


def train(owner, step, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(owner.parameters(), 0.1)
    for seed in range(2):
        step(*batch(8, seed))
        optimizer.step()
        optimizer.zero_grad()


def trained_plainly(twin):
    train(twin, lambda x, y: F.cross_entropy(plain_forward(twin, x), y).backward())
    return twin


def assert_has_weights_of(pipe, twin):
    for name, parameter in pipe.named_parameters():
        torch.testing.assert_close(parameter, twin.get_parameter(name), rtol=1e-3, atol=1e-4)


def after_training_or_loading(folder):
    model, x = classifier(), batch(4)[0]
    pipe, twin = pipeline(model), trained_plainly(classifier())
    torch.testing.assert_close(model(x), plain_forward(classifier(), x), rtol=1e-3, atol=1e-3)  # still whole
    train(pipe, pipe.step)
    save_checkpoint(folder, pipe)
    loaded = classifier(seed=1)
    load_checkpoint(folder, pipeline(loaded))
    for own in (model, loaded):
        for use in (own, lambda _: own.state_dict(), lambda _: pickle.dumps(own), copy.deepcopy(own)):  # noqa: B023
            with pytest.raises(ConfigError, match=ABSENT):
                use(x)
        with pytest.raises(ConfigError, match=r"another rank held .* keep that cut"):
            pipeline(own, partition=[2, 8])
        assert_has_weights_of(pipeline(own), twin)

    model.load_state_dict(pipe.mesh.gather(pipe.full_state_dict())[0])
    torch.testing.assert_close(model(x), plain_forward(twin, x), rtol=1e-3, atol=1e-3)
    assert_has_weights_of(pipeline(model, partition=[2, 8]), twin)


def test_a_model_of_which_a_rank_has_trained_only_a_part_cannot_be_used_whole(ranks, tmp_path):
    ranks(2).run(after_training_or_loading, tmp_path / "saved")


def saved_by_itself(folder):
    model = families.build("llama")
    pipeline(model, loss_fn=families.on_logits).step(*families.padded())
    with pytest.raises(ConfigError, match=ABSENT):
        model.save_pretrained(folder / str(dist.get_rank()))
    assert not list(folder.rglob("*.safetensors"))


def test_nor_can_it_save_itself(ranks, tmp_path):
    ranks(2).run(saved_by_itself, tmp_path)


def averaged():
    model, twin = classifier(), classifier()
    pipe, ours, plain = pipeline(model), AveragedModel(model), AveragedModel(twin)
    for _ in range(2):
        train(pipe, pipe.step)
        ours.update_parameters(model)
        plain.update_parameters(trained_plainly(twin))
    with pytest.raises(ConfigError, match=ABSENT):
        ours(batch(4)[0])
    assert_has_weights_of(pipeline(ours.module), plain.module)


def test_an_averaged_model_has_the_same_layers_as_its_rank(ranks):
    ranks(2).run(averaged)


def freed():
    model = classifier()
    storages = {name: weakref.ref(p.untyped_storage()) for name, p in model.named_parameters()}
    pipe = pipeline(model)
    pipe.step(*batch(8))
    assert {name for name, storage in storages.items() if storage()} == dict(pipe.named_parameters()).keys()


def test_the_first_step_frees_the_other_ranks_share_of_a_model_with_real_weights(ranks):
    ranks(2).run(freed)


def made_beforehand():
    with torch.device("meta"):
        model = classifier()
    optimizer, fired = torch.optim.SGD(model.parameters(), 0.1), set()
    for name, parameter in model.named_parameters():
        parameter.own_name = name
        parameter.register_post_accumulate_grad_hook(lambda parameter: fired.add(parameter.own_name))
    pipe, twin = pipeline(model), classifier()
    twin.load_state_dict(pipe.mesh.gather(pipe.full_state_dict())[0])
    train(pipe, pipe.step, optimizer)
    assert_has_weights_of(pipe, trained_plainly(twin))
    assert fired == dict(pipe.named_parameters()).keys()


def test_an_optimizer_attributes_and_hooks_survive_the_meta_device(ranks):
    ranks(2).run(made_beforehand)


def halve(parameter):
    parameter.grad.mul_(0.5)


def hooked(replicas):
    def with_hooks(model):
        for parameter in model.parameters():
            parameter.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
            parameter.register_post_accumulate_grad_hook(halve)
        return model

    twin, pipe = with_hooks(classifier()), pipeline(with_hooks(classifier()), data_parallel=replicas)
    for seed in range(2):  # accumulated
        x, y = batch(8, seed)
        F.cross_entropy(plain_forward(twin, x), y).backward()
        pipe.step(x.chunk(replicas)[pipe.replica], y.chunk(replicas)[pipe.replica])
    assert_matches(pipe, gradients(twin))


@pytest.mark.parametrize("replicas", [1, 2])
def test_gradient_hooks_act_as_under_one_backward_pass(ranks, replicas):
    ranks(2).run(hooked, replicas)


def resized(folder):
    model = families.build("llama")
    pipe = pipeline(model, loss_fn=families.on_logits)
    model.resize_token_embeddings(70, mean_resizing=False)
    with pytest.raises(ConfigError, match=r"embed_tokens.weight was resized.*build the whole model first"):
        pipe.step(*families.padded())

    with torch.device("meta"):
        model = families.build("llama")
    model.resize_token_embeddings(70, mean_resizing=False)
    with pytest.raises(
        ConfigError, match=r"another vocabulary.*from_pretrained, call resize_token_embeddings"
    ):
        pipeline(model, weights=folder)
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(70, mean_resizing=False)
    families.check_model(model, *families.padded())


def test_a_vocabulary_is_resized_before_the_pipeline_and_with_its_weights(ranks, tmp_path):
    families.build("llama").save_pretrained(tmp_path)
    ranks(2).run(resized, tmp_path)


class StartsAtZero(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(6, 6)
        nn.init.zeros_(self.out.weight)

    def forward(self, x):
        return x + self.out(x)


class Repeatable(StartsAtZero):
    def reset_parameters(self):
        nn.init.zeros_(self.out.weight)


def test_what_a_constructor_initialised_on_the_meta_device_is_repeated_or_refused():
    with torch.device("meta"):
        lost, repeated, later = nn.Sequential(StartsAtZero()), nn.Sequential(Repeatable()), classifier()
    nn.init.zeros_(later[-1].weight)
    for model in (lost, later):
        with pytest.raises(ConfigError, match=r"lost the initial values.*reset_parameters\(\)"):
            pipeline(model)
    assert not pipeline(repeated).state_dict()["0.out.weight"].any()


def on_one_stages_parameters():
    pipe = check_step(classifier(), *batch(8))
    with pytest.raises(ConfigError, match=r"this rank's gradients alone; call pipe.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(pipe.parameters(), 0.1)
    grads = reference(classifier(), *batch(8))[1].values()
    assert pipe.clip_grad_norm_(0.1) == pytest.approx(nn.utils.get_total_norm(grads).item(), rel=1e-3)

    with pytest.raises(ConfigError, match=r"pass it process_group=pipe.replica_group"):
        ZeroRedundancyOptimizer(list(pipe.parameters()), torch.optim.SGD, lr=0.1).step()
    with pytest.raises(ConfigError, match="LBFGS"):
        torch.optim.LBFGS(pipe.parameters()).step(lambda: pipe.step(*batch(8)))
    assert_has_weights_of(pipe, classifier())

    unrelated = nn.Linear(2, 2)
    unrelated(torch.ones(2)).sum().backward()
    assert nn.utils.clip_grad_norm_(unrelated.parameters(), 0.1) == pytest.approx(6**0.5)

    model = classifier()
    fully_shard(model[1][0].f, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ConfigError, match=r"is under fully_shard.*ZeroRedundancyOptimizer"):
        pipeline(model)


def test_calls_that_cannot_be_right_on_one_stages_parameters_are_refused_with_the_cure(ranks):
    ranks(2).run(on_one_stages_parameters)


class Gated(nn.Linear):
    def forward(self, x, gate):
        return super().forward(x) * gate


def outside_the_model():
    (x, y), gain = batch(8), nn.Parameter(torch.ones(()))
    layers = [nn.Linear(6, 6), Apply(lambda x: x * gain), Apply(lambda x: x * gain), nn.Linear(6, CLASSES)]
    with pytest.raises(ConfigError, match=r"no parameter of the model.*make it a parameter of a layer"):
        pipeline(nn.Sequential(*layers), partition=[2, 2]).step(x, y)

    torch.manual_seed(0)
    model, encoder = nn.Sequential(Gated(6, CLASSES)), nn.Linear(6, 1)
    loss = F.cross_entropy(model[0](x, encoder(x)), y)
    (expected,) = torch.autograd.grad(loss, encoder.weight)
    pipe = pipeline(model, 2, data_parallel=2)
    x, y = x.chunk(2)[pipe.replica], y.chunk(2)[pipe.replica]
    pipe.step(x, y, gate=encoder(x))
    torch.testing.assert_close(encoder.weight.grad, expected)


def test_a_parameter_outside_the_model_gets_its_whole_gradient_or_is_refused(ranks):
    ranks(2).run(outside_the_model)


def left_in_a_list():
    left = []

    class Leaving(nn.Linear):
        def forward(self, x):
            left.append((y := super().forward(x)).square().mean())
            return y

    def loss_fn(output, target):
        return F.cross_entropy(output, target) + (left.pop() if left else 0)

    with pytest.raises(ConfigError, match=r"keeps a tensor with its graph.*add_loss"):
        model = nn.Sequential(Leaving(6, WIDTH), nn.Linear(WIDTH, CLASSES))
        pipeline(model, loss_fn=loss_fn).step(*batch(8))


def test_an_extra_loss_that_no_loss_would_include_is_refused(ranks):
    ranks(2).run(left_in_a_list)
    with pytest.raises(ConfigError, match="outside a Pipeline's step"):
        add_loss("balance", torch.ones((), requires_grad=True))


SHARED = {"scale": 1.0}


class Writing(nn.Linear):
    def forward(self, x):
        SHARED["scale"] = 3.0
        return super().forward(x)


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Writing(6, 6), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x * SHARED["scale"]


def through_a_global():
    SHARED["scale"] = 1.0
    with pytest.raises(ConfigError, match="SHARED"):
        pipeline(Reading(), blocks="blocks").step(*batch(8))


def test_a_global_that_a_block_writes_and_forward_reads_is_refused(ranks):
    ranks(2).run(through_a_global)


def twice_the_same(mode):
    def in_place(pair):
        return pair[0].mul_(2).tanh() + pair[1]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), Apply(lambda y: (y, y)), Apply(in_place), nn.Linear(6, CLASSES))
    try:
        check_step(model, *batch(8), activations=mode, partition=[2, 2] if dist.is_initialized() else None)
    except ConfigError as error:
        assert "in place" in str(error) and "clone" in str(error)


@pytest.mark.parametrize("mode", ["store", "reverse"])
def test_a_tensor_that_is_passed_on_twice_and_changed_in_place_is_right_or_refused(ranks, mode):
    twice_the_same(mode)
    ranks(2).run(twice_the_same, mode)


class Graph(nn.Linear):
    def __init__(self, seed):
        super().__init__(6, CLASSES)
        edges = torch.rand(6, 6, generator=torch.Generator().manual_seed(seed))
        self.register_buffer("edges", edges.where(edges > 0.5, 0).to_sparse())

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.edges, x.T).T)


def sparse_buffers():
    def model(seed):
        torch.manual_seed(0)
        return nn.Sequential(Graph(seed))

    (x, y), pipe = batch(8), pipeline(model(dist.get_rank()), 2, data_parallel=2)
    pipe.step(x.chunk(2)[pipe.replica], y.chunk(2)[pipe.replica])
    assert_matches(pipe, reference(model(0), x, y)[1])


def test_replicas_start_from_the_first_ones_sparse_buffers(ranks):
    ranks(2).run(sparse_buffers)


def test_a_rerun_that_differs_only_in_later_columns_is_refused():
    runs = [0]

    def unsteady(x):
        runs[0] += 1
        return torch.cat([x[:, :64], x[:, 64:] * (1 + runs[0] / 10)], 1).tanh()

    model = nn.Sequential(nn.Linear(6, 320), Apply(unsteady), nn.Linear(320, CLASSES))
    with pytest.raises(StreamError, match="rerun"):
        pipeline(model, 1, activations="checkpoint").step(*batch(128))


def refused_step():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(6, WIDTH), nn.BatchNorm1d(WIDTH), sequence(2), nn.Linear(2 * WIDTH, CLASSES)
    )
    (x, y), pipe = batch(8), pipeline(model, 2)
    pipe.step(x, y)
    before = {name: buffer.clone() for name, buffer in pipe.named_buffers()}
    x[5, 0] = torch.nan
    with pytest.raises(StreamError, match="NaN"):
        pipe.step(x, y)
    torch.testing.assert_close(dict(pipe.named_buffers()), before, rtol=0, atol=0)


def test_a_refused_step_leaves_the_statistics_as_they_were(ranks):
    ranks(2).run(refused_step)


class Basic(nn.Linear):
    pass


class LikeResNet(nn.Module):
    def __init__(self):
        super().__init__()
        widths = {"layer1": (6, 8), "layer2": (8, 16), "layer3": (16, 32), "layer4": (32, 256)}
        for name, (before, width) in widths.items():
            self.add_module(name, nn.Sequential(Basic(before, width), Basic(width, width)))

    def forward(self, x):
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))


def test_lists_of_one_kind_of_block_are_all_asked_for_however_their_sizes_differ():
    with pytest.raises(ConfigError, match=r"pass blocks=\['layer1', 'layer2', 'layer3', 'layer4'\]"):
        pipeline(LikeResNet())


def with_lora():
    base = families.build(
        "gpt2", n_layer=6, vocab_size=4000
    )  # as in distilgpt2, the head outweighs the blocks
    model = peft.get_peft_model(base, peft.LoraConfig("CAUSAL_LM", r=2, fan_in_fan_out=True))
    pipe = families.check_model(model, *families.padded())
    torch.optim.AdamW([parameter for parameter in pipe.parameters() if parameter.requires_grad]).step()


def test_the_default_cut_gives_every_rank_something_to_train(ranks):
    ranks(2).run(with_lora)


def test_a_tensor_without_a_row_for_each_sample_is_named_with_the_cure():
    inputs = {"input_ids": torch.zeros(4, 9), "pixel_values": torch.zeros(24, 5), "grid": torch.zeros(3, 3)}
    with pytest.raises(ConfigError, match=r"inputs.pixel_values has 24.*pass a list of microbatches"):
        pipeline(classifier()).step(inputs, None)


def calls_to_build(blocks):
    """Count the calls of Python's functions, which do not depend on how busy the machine is."""
    with torch.device("meta"):
        model = families.build("llama", num_hidden_layers=blocks)
    count = [0]
    sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
    try:
        pipeline(model)
    finally:
        sys.setprofile(None)
    return count[0]


def test_the_work_of_building_a_pipeline_is_linear_in_the_number_of_blocks():
    calls_to_build(2)
    assert calls_to_build(120) < 11 * calls_to_build(12)
