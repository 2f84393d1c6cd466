"""Generation and Hugging Face's Trainer on a GPU, with ranks that share it."""

import copy

import pytest
import torch

from families import build, on_logits, padded
from gpus import MOCK, NEEDS_A_GPU, device
from reference import pipeline
from revpipe import make_reversible

pytestmark = NEEDS_A_GPU


def same_tokens(is_reversible):
    model = make_reversible(build("llama")) if is_reversible else build("llama")
    twin, pipe = (
        copy.deepcopy(model).eval().to(device()),
        pipeline(model, 2, loss_fn=on_logits, device=device()),
    )
    inputs = {name: tensor.flip(1) for name, tensor in padded(3)[0].items()}  # padded on the left
    for way in ({}, {"do_sample": True}, {"num_beams": 2}):
        torch.manual_seed(0)
        ours = pipe.generate(inputs, max_new_tokens=4, **way)
        torch.manual_seed(0)
        theirs = twin.generate(
            **{name: t.to(device()) for name, t in inputs.items()}, max_new_tokens=4, **way
        )
        assert ours.device == theirs.device
        assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("is_reversible", [False, True])
def test_generated_tokens_are_the_models_own(ranks, is_reversible):
    ranks(2).run(same_tokens, is_reversible)


def trained(folder, is_sft, pipeline=None):
    from trainers import logged, trainer

    script = {"max_steps": 6, "eval_steps": 3, "use_cpu": False, "save_strategy": "steps", "save_steps": 3}
    if is_sft:
        import trl

        script["kind"] = trl.SFTTrainer
    trainer(folder, pipeline, **script).train()
    (made := trainer(folder, pipeline, **script)).train(str(folder / "checkpoint-3"))
    assert made.args.device.type == "cuda"
    return logged(made)


@pytest.mark.skipif(MOCK, reason="accelerate asks the driver")
@pytest.mark.parametrize("is_sft", [False, True])
def test_a_trainer_logs_what_one_process_logs_and_resumes(ranks, tmp_path, is_sft):
    pytest.importorskip("trl" if is_sft else "accelerate")
    from trainers import assert_same_logs

    (expected,) = ranks(1).run(trained, tmp_path / "alone", is_sft)
    assert_same_logs(ranks(2).run(trained, tmp_path / "piped", is_sft, {}), expected, 1e-3)
