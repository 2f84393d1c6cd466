"""Fine-tune a chat model with LoRA through TRL: torchrun --nproc_per_node=2 examples/sft.py"""

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TextStreamer
from trl import SFTConfig, SFTTrainer

from revpipe.huggingface import pipelined

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Python's help on the methods of a string stands in for your data.
asked = {f"What does str.{name} do?": getattr(str, name).__doc__ for name in dir(str) if name[0] != "_"}
chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in asked.items()]
data, tokenizer = Dataset.from_dict({"messages": chats}), AutoTokenizer.from_pretrained(NAME)

lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
gpu = torch.cuda.is_available()
args = SFTConfig("tuned", max_steps=8, learning_rate=2e-3, logging_steps=1, bf16=gpu, use_cpu=not gpu)
trainer = pipelined(SFTTrainer)(NAME, args, train_dataset=data, peft_config=lora)
trainer.train()
trainer.save_model()  # for peft.AutoPeftModelForCausalLM.from_pretrained("tuned")

prompt = tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True, return_tensors="pt")
trainer.pipe.generate(prompt, max_new_tokens=20, streamer=TextStreamer(tokenizer))
