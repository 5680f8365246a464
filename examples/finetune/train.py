"""Teaches a small chat model to answer sums in words, with TRL and LoRA. Nothing in it is particular to trainwire."""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven"),
    *("eight", "nine", "ten", "eleven", "twelve", "thirteen", "fourteen"),
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
arguments = parser.parse_args()

set_seed(0)  # before LoRA's weights are drawn
examples = [
    {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "completion": [{"role": "assistant", "content": f"That makes {NUMBERS[a + b]}."}],
    }
    for a in range(8)
    for b in range(8)
]
config = SFTConfig(
    "out",
    max_steps=arguments.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    logging_steps=2,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
    bf16=False,
    gradient_checkpointing=False,
    report_to="none",
)
lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
trainer = SFTTrainer(arguments.model, config, train_dataset=Dataset.from_list(examples), peft_config=lora)
trainer.train()
trainer.save_model("out/adapter")
