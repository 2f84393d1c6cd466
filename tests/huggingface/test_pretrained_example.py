"""A real pretrained model: the LoRA example, and the memory that loading takes."""

import re
from pydoc_data.topics import topics

import peft
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download

from launching import ROOT, torchrun
from reference import pipeline
from revpipe.measure.resident import peak_rss_bytes

pytestmark = pytest.mark.slow

NAME, EXAMPLE = "HuggingFaceTB/SmolLM2-135M", ROOT / "examples/lora.py"


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def adapted(model):
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"]))


def blank(folder):
    torch.manual_seed(0)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(
            hf.AutoConfig.from_pretrained(folder), dtype=torch.float32
        )
    return adapted(model)


@pytest.mark.longest
def test_the_example_follows_a_plain_run_and_its_result_loads(folder, tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) <= 60
    found = list(map(float, re.findall(r"loss (\S+)", torchrun(2, EXAMPLE, cwd=tmp_path).stdout)))

    # The reference takes only the adapters' random start from revpipe.
    model = adapted(hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    start = pipeline(blank(folder), weights=folder).state_dict()
    model.load_state_dict({key: value for key, value in start.items() if "lora_A" in key}, strict=False)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    texts = [" ".join(text.split()) for topic in sorted(topics) for text in topics[topic].split("\n\n")]
    optimizer, expected = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3), []
    for step in range(8):
        batch = tokenizer(
            texts[step::8][:8], padding=True, truncation=True, max_length=32, return_tensors="pt"
        )
        loss = model(**batch, labels=batch.input_ids.where(batch.attention_mask == 1, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert found == pytest.approx(expected, abs=2e-4)

    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "lora-adapter", dtype=torch.float32)
    torch.testing.assert_close(loaded(**batch).logits, model(**batch).logits, rtol=1e-3, atol=5e-3)


def loading(folder):
    model, made = blank(folder), []
    rise = peak_rss_bytes(lambda: made.append(pipeline(model, weights=folder)))
    own = sum(tensor.nbytes for _, tensor in (*made[0].named_parameters(), *made[0].named_buffers()))
    return rise, own, sum(parameter.nbytes for parameter in model.parameters())


def test_loading_takes_a_rank_little_more_than_its_own_tensors(ranks, folder):
    for rise, own, whole in ranks(2).run(loading, folder):
        assert own <= rise <= 1.25 * own < whole
