"""Pretrain a reversible Llama on two ranks, with samples along the way: python examples/pretrain.py"""

from pydoc_data.topics import topics

import torch
from transformers import (
    ByT5Tokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import revpipe
from revpipe.huggingface import pipelined

CONTEXT = 64


def train():
    args = TrainingArguments(
        "pretrained",
        max_steps=120,
        per_device_train_batch_size=16,
        learning_rate=5e-3,
        logging_steps=20,
        eval_strategy="steps",
        eval_steps=40,
    )
    # Python's own help texts stand in for your data, and each byte is a token.
    tokenizer = ByT5Tokenizer()
    tokens = tokenizer(" ".join(" ".join(topics.values()).split()[:20_000])).input_ids
    rows = [tokens[start : start + CONTEXT] for start in range(0, len(tokens) - CONTEXT, CONTEXT)]
    data = [{"input_ids": row, "labels": row} for row in rows]

    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 6, "num_attention_heads": 4}
    with torch.device("meta"):  # each rank will give memory only to its own layers
        model = revpipe.make_reversible(LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)))

    class Samples(TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            prompt = tokenizer("The ", add_special_tokens=False, return_tensors="pt")
            sample = trainer.pipe.generate(prompt, max_new_tokens=50, do_sample=True, top_k=5)
            if state.is_world_process_zero:
                print("Sample:", tokenizer.decode(sample[0]))

    trainer = pipelined(Trainer)(
        model,
        args,
        train_dataset=data[32:],
        eval_dataset=data[:32],
        processing_class=tokenizer,
        callbacks=[Samples()],
        pipeline={"num_microbatches": 4},
    )
    if trainer.is_world_process_zero():
        print(trainer.pipe)
    trainer.train()
    trainer.save_model()  # for AutoModelForCausalLM.from_pretrained("pretrained", trust_remote_code=True)
    return trainer.evaluate()["eval_loss"]


print("Validation loss:", revpipe.launch(train, ranks=2))
