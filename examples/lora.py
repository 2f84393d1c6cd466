"""Fine-tune a pretrained model with LoRA: torchrun --nproc_per_node=2 examples/lora.py"""

from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from revpipe import Pipeline, init_distributed

NAME, STEPS, BATCH = "HuggingFaceTB/SmolLM2-135M", 8, 8

device = init_distributed()
torch.manual_seed(0)
folder = snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "*.safetensors"])
tokenizer = AutoTokenizer.from_pretrained(folder)
tokenizer.pad_token = tokenizer.eos_token

with torch.device("meta"):  # no memory yet: each rank will read only its own layers from the folder
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME), dtype=torch.float32)
model = get_peft_model(model, LoraConfig("CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"]))
pipe = Pipeline(
    model, weights=folder, loss_fn=lambda output, _: output.loss, num_microbatches=4, device=device
)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-3)

# Python's own help texts stand in for your data.
texts = [" ".join(text.split()) for topic in sorted(topics) for text in topics[topic].split("\n\n")]
for step in range(STEPS):
    batch = tokenizer(
        texts[step::STEPS][:BATCH], padding=True, truncation=True, max_length=32, return_tensors="pt"
    )
    batch["labels"] = batch.input_ids.where(batch.attention_mask == 1, -100)
    loss = pipe.step(batch, None)  # the model computes its own loss, so there are no targets
    optimizer.step()
    optimizer.zero_grad()
    if pipe.is_last:
        print(f"step {step}: loss {loss:.5f}")

pipe.save_pretrained("lora-adapter")  # for peft.AutoPeftModelForCausalLM.from_pretrained
