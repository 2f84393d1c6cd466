"""Teach a chat model to prefer short answers, by DPO with LoRA: torchrun --nproc_per_node=2 examples/dpo.py

DPO compares the model with a frozen reference. That is the same model with its adapter switched off, so it
takes no memory of its own.
"""

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from revpipe import Pipeline, init_distributed

NAME, STEPS, PAIRS, BETA = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 2, 0.1

init_distributed()
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"]))


def pair(number):
    """Return one microbatch, with the chosen answer and the rejected one, and the answers' tokens."""
    question = [{"role": "user", "content": f"What is {number} plus 1?"}]
    answers = (f"{number + 1}.", f"That is a great question! The answer is {number + 1}.")
    chats = [[*question, {"role": "assistant", "content": answer}] for answer in answers]
    inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    labels = inputs.input_ids.where(inputs.attention_mask == 1, -100)
    labels[:, : len(tokenizer.apply_chat_template(question, add_generation_prompt=True).input_ids)] = -100
    return inputs, labels


def preference(output, labels):
    """Return the log of how much likelier the chosen answer is than the rejected one."""
    logits, labels = output.logits[:, :-1].flatten(0, 1), labels[:, 1:].to(output.logits.device)
    chosen, rejected = -F.cross_entropy(logits, labels.flatten(), reduction="none").view(2, -1).sum(1)
    return chosen - rejected


def dpo_loss(output, target):
    return -F.logsigmoid(BETA * (preference(output, target["labels"]) - target["reference"])).mean()


pipe = Pipeline(model, loss_fn=dpo_loss, loss_weight=lambda _: 1, num_microbatches=PAIRS)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-3)

for step in range(STEPS):
    pairs, targets = [pair(PAIRS * step + number) for number in range(PAIRS)], []
    for inputs, labels in pairs:
        with model.disable_adapter():
            output = pipe.predict([inputs])  # only the last rank gets it, and only that one needs targets
        if pipe.is_last:
            targets.append({"labels": labels, "reference": preference(output[0], labels)})
    loss = pipe.step([inputs for inputs, _ in pairs], targets or None)
    optimizer.step()
    optimizer.zero_grad()
    if pipe.is_last:
        print(f"step {step}: loss {loss:.5f}")

pipe.save_pretrained("preferring")
