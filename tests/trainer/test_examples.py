"""The examples that pretrain, fine-tune and align a language model, each beside a run without revpipe."""

import ast
import re
import subprocess
import sys

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from launching import ROOT, environment, torchrun

pytestmark = pytest.mark.slow
EXAMPLES, NAME = ROOT / "examples", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def modules_in_a_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))


def python(script, folder):
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=environment(), cwd=folder
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.longest
def test_pretraining_learns_samples_and_leaves_a_folder_for_transformers(tmp_path):
    printed = python(EXAMPLES / "pretrain.py", tmp_path)
    assert printed.count("Sample: The ") == 4
    loss = float(re.search(r"Validation loss: (\S+)", printed)[1])
    from pydoc_data.topics import topics

    tokens = hf.AutoTokenizer.from_pretrained(tmp_path / "pretrained")(
        " ".join(" ".join(topics.values()).split())
    )
    held_out = torch.tensor(tokens.input_ids[: 32 * 64]).view(32, 64)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "pretrained", trust_remote_code=True)
    assert model(held_out, labels=held_out).loss.item() == pytest.approx(loss, abs=1e-4)
    frequencies = held_out.flatten().bincount() / held_out.numel()
    assert loss < torch.special.entr(frequencies).sum()  # it has learnt more than the letters' frequencies


@pytest.mark.longest
def test_fine_tuning_takes_25_lines_and_follows_trl_in_one_process(tmp_path):
    text = (EXAMPLES / "sft.py").read_text()
    assert len(text.splitlines()) <= 25
    short = text.replace("max_steps=8", "max_steps=3, per_device_train_batch_size=4")
    plain = short.replace("pipelined(SFTTrainer)", "SFTTrainer").replace(
        "trainer.pipe.", "trainer.model.eval()."
    )
    plain = plain.replace("generate(prompt", "generate(**prompt")
    printed = {}
    for name, script in (("piped", short), ("plain", plain)):
        (tmp_path / name).mkdir()
        (file := tmp_path / name / "sft.py").write_text(script)
        printed[name] = (
            torchrun(2, file, cwd=file.parent).stdout if name == "piped" else python(file, file.parent)
        )
    assert printed["piped"].partition("<|im_start|>")[1:] == printed["plain"].partition("<|im_start|>")[1:]
    assert "assistant" in printed["piped"]
    found, expected = (
        [
            row[key]
            for row in hf.TrainerState.load_from_json(file).log_history
            for key in ("loss", "grad_norm")
        ]
        for file in (tmp_path / name / "tuned/checkpoint-3/trainer_state.json" for name in printed)
    )
    assert found == pytest.approx(expected, abs=1e-4)
    ours, theirs = (peft.load_peft_weights(str(tmp_path / name / "tuned")) for name in printed)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


def test_the_readmes_script_learns_and_leaves_an_adapter_for_transformers(tmp_path):
    script = re.search(r"`tune.py`:\n\n```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    (tmp_path / "tune.py").write_text(script)
    assert "Locker 500 belongs to Ada." in torchrun(2, "tune.py", cwd=tmp_path).stdout
    tokenizer, model = (
        kind.from_pretrained(tmp_path / "adapter") for kind in (hf.AutoTokenizer, hf.AutoModelForCausalLM)
    )
    tokens = model.generate(**tokenizer("Locker 500", return_tensors="pt"), max_new_tokens=4)
    assert tokenizer.decode(tokens[0]) == "Locker 500 belongs to Ada."


@pytest.mark.longest
def test_dpo_follows_a_plain_loop_with_a_separate_reference_model(tmp_path):
    found = list(map(float, re.findall(r"loss (\S+)", torchrun(2, EXAMPLES / "dpo.py", cwd=tmp_path).stdout)))

    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"]))
    reference = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    # Only the data comes from the example.
    (pair,) = (
        node
        for node in ast.parse((EXAMPLES / "dpo.py").read_text()).body
        if getattr(node, "name", "") == "pair"
    )
    exec(ast.unparse(pair), names := {"tokenizer": hf.AutoTokenizer.from_pretrained(NAME)})

    def log_likelihoods(scorer, inputs, labels):
        each = scorer(**inputs).logits[:, :-1].log_softmax(-1).gather(-1, inputs.input_ids[:, 1:, None])
        return (each[..., 0] * (labels[:, 1:] != -100)).sum(1)

    optimizer, expected = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3), []
    for step in range(4):
        losses = []
        for own in map(names["pair"], (2 * step, 2 * step + 1)):
            with torch.no_grad():
                before = log_likelihoods(reference, *own)
            chosen, rejected = log_likelihoods(model, *own) - before
            losses.append(-F.logsigmoid(0.1 * (chosen - rejected)))
        (loss := sum(losses) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert found == pytest.approx(expected, abs=2e-4)
    assert found[-1] < 0.8 * found[0]
