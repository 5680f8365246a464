"""resuming_job.py STEPS KILL_AT: TRL fine-tunes SmolLM2-135M with LoRA, and saves and loads its own checkpoints."""

import contextlib
import glob
import os
import sys
import time

import datasets
import peft
import transformers
import trl

STEPS, KILL_AT = map(int, sys.argv[1:])
IS_FIRST = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"


class Clock(transformers.TrainerCallback):
    """It prints, and keeps nothing."""

    def on_step_begin(self, args, state, control, **_):
        say("BEGAN", time.time())
        if IS_FIRST and (args.process_index, state.global_step) == (1, KILL_AT):
            print(f"KILLED {time.time()}\n", end="", flush=True)
            os.kill(os.getpid(), 9)

    def on_pre_optimizer_step(self, *_, **__):
        say("AVERAGED", time.time())

    def on_step_end(self, args, state, control, **_):
        say("ENDED", time.time())
        if state.global_step == KILL_AT + 1:
            say("CAUGHT-UP", time.time())


def say(label, figure):
    if os.environ["RANK"] == "0":
        print(f"{label} {figure}\n", end="", flush=True)


def held_bytes():
    for path in glob.glob("/proc/self/fd/*"):
        with contextlib.suppress(OSError):
            if "memfd:trainwire" in os.readlink(path):
                yield os.stat(path).st_size


rows = [{"text": " ".join(f"{n + k} and {k} make {n + 2 * k}." for k in range(12))} for n in range(256)]
options = {"max_length": 64, "per_device_train_batch_size": 1, "save_steps": 20, "logging_steps": 5, "bf16": False}
config = trl.SFTConfig("out", max_steps=STEPS, use_cpu=True, report_to="none", disable_tqdm=True, **options)
trainer = trl.SFTTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    config,
    train_dataset=datasets.Dataset.from_list(rows),
    peft_config=peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]),
    callbacks=[Clock()],
)
last = transformers.trainer_utils.get_last_checkpoint("out") if os.path.isdir("out") else None
trainer.train(resume_from_checkpoint=last)
trained = sum(weight.nbytes for weight in trainer.model.parameters() if weight.requires_grad)
say("SNAPSHOT", max(held_bytes(), default=0) / (3 * trained))  # AdamW keeps two values for each weight
time.sleep(0.2)  # under torchrun, a thread of Gloo that is still busy as Python exits aborts it
