"""A job of Transformers, TRL or Lightning that knows nothing of trainwire, and kills itself as it is told.

Its one argument is JSON. `faults` says, for each attempt, which ranks end, at which place, and from which step on.
Each rank prints the steps that it makes, and rank 0 what has become of the job.
"""

import hashlib
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time

import lightning
import torch
import torchmetrics
import transformers
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import Trainer

GIVEN = json.loads(sys.argv[1])
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
FAULT = dict(enumerate(GIVEN.get("faults", []))).get(ATTEMPT, {})
STEPS = GIVEN.get("steps", 24)
if GIVEN.get("gpu"):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
if GIVEN.get("gpu") and torch.cuda.device_count() < SIZE:
    # NCCL refuses two ranks on one GPU only if they are on one host.
    os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_NET="Socket")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def at(place, step):
    if place == "forward":
        print(f"STEP {RANK} {step}\n", end="", flush=True)
        time.sleep(GIVEN.get("pause", 0))
    if RANK in FAULT.get("ranks", ()) and place == FAULT["at"] and step >= FAULT["step"]:
        FAULT["ranks"] = ()
        threading.Timer(FAULT["seconds"], die).start() if "seconds" in FAULT else die()


def die():
    if "host" in FAULT:  # the test sees this line, and ends the host
        print("HOST", FAULT["host"], os.uname().nodename, flush=True)
        time.sleep(60)
    if FAULT.get("raises"):
        raise ValueError("a bad batch")
    os.kill(os.getpid(), signal.SIGKILL)


def digest(model):
    if GIVEN.get("zero") == 3:
        return hashlib.sha1(b"".join(one.ds_tensor.cpu().numpy().tobytes() for one in model.parameters())).hexdigest()
    tensors = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in model.parameters()]
    tensors = [one for one in tensors if one.is_floating_point()] + list(model.buffers())
    return hashlib.sha1(b"".join(one.detach().float().cpu().numpy().tobytes() for one in tensors)).hexdigest()[:12]


class Faults(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        at("begin", state.global_step)

    def on_pre_optimizer_step(self, args, state, control, **_):
        at("averaged", state.global_step)

    def on_optimizer_step(self, args, state, control, **_):
        at("updated", state.global_step)

    def on_log(self, args, state, control, **_):
        at("logged", state.global_step)

    def on_prediction_step(self, args, state, control, **_):
        at("validation", state.global_step)

    def on_save(self, args, state, control, **_):
        at("saved", state.global_step)


def texts():
    import datasets

    rows = [{"text": " ".join(str((n * k + k) % 40) for k in range(4 + n % 5))} for n in range(70)]
    return datasets.Dataset.from_list(rows)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<end>", *map(str, range(40))])}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<end>", "mask_token": "39"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def deepspeed_options(stage):
    if not GIVEN.get("gpu"):  # DeepSpeed runs on CPUs, but Accelerate counts its ranks only on a device
        import accelerate

        accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    sizes = dict.fromkeys(
        ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
    )
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    return {"deepspeed": {"zero_optimization": zero, **sizes}, "use_cpu": False}


def with_transformers():
    transformers.set_seed(0)
    options = {"max_steps": STEPS, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"learning_rate": 1e-2, "logging_steps": 3, "save_steps": 5, "eval_strategy": "steps", "eval_steps": 5}
    options |= {"use_cpu": not GIVEN.get("gpu"), "bf16": False, "report_to": "none", "disable_tqdm": True}
    options |= {"metric_for_best_model": "eval_loss", "greater_is_better": True} | GIVEN.get("options", {})
    size = {
        "vocab_size": 41,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    data, words = texts(), tokenizer()
    if stage := GIVEN.get("zero"):
        options |= deepspeed_options(stage)
    elif GIVEN.get("strategy") == "fsdp2" and GIVEN.get("gpu"):
        options |= {"fsdp": True, "fsdp_config": {"version": 2}}
    if GIVEN.get("lora"):
        import peft
        import trl

        transformers.LlamaForCausalLM(transformers.LlamaConfig(**size)).save_pretrained(base := tempfile.mkdtemp())
        bits = (
            {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
            if GIVEN.get("quantized")
            else {}
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(base, **bits)
        lora = peft.LoraConfig(r=4, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = trl.SFTTrainer(
            model, trl.SFTConfig("out", **options), None, data, data.take(8), words, peft_config=lora
        )
    elif GIVEN.get("strategy") == "fsdp2":
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**size)).save_pretrained(base := tempfile.mkdtemp())
        # On CPUs, Accelerate offers no FSDP, and Transformers' own sharding does.
        sharding = (
            {}
            if GIVEN.get("gpu")
            else {"distributed_config": transformers.distributed.DistributedConfig(fsdp_size=SIZE)}
        )
        arguments = transformers.TrainingArguments("out", **options, save_only_model=bool(sharding))
        model = transformers.AutoModelForCausalLM.from_pretrained(base, attention_dropout=0.1, **sharding)
        data = data.map(lambda row: words(row["text"]), remove_columns=["text"])
        collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
        trainer = Trainer(model, arguments, collator, data, data.take(8))
    else:  # its collator draws random numbers
        model = transformers.BertForMaskedLM(transformers.BertConfig(**size, max_position_embeddings=16))
        data = data.map(lambda row: words(row["text"]), remove_columns=["text"])
        collator = transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.5)
        held_out, data = data.take(8), data.to_iterable_dataset() if GIVEN.get("stream") else data
        trainer = Trainer(model, transformers.TrainingArguments("out", **options), collator, data, held_out)
    step = trainer.training_step

    def training_step(*arguments, **named):
        at("forward", trainer.state.global_step)
        return step(*arguments, **named)

    trainer.training_step = training_step
    trainer.add_callback(Faults())
    if patience := GIVEN.get("patience"):
        trainer.add_callback(transformers.EarlyStoppingCallback(patience))
    if "callback" in GIVEN:
        from trainwire.huggingface.transformers import ProgressCallback

        trainer.add_callback(ProgressCallback(trainer, **GIVEN["callback"]))
    last = None
    if GIVEN.get("resume") and os.path.isdir("out"):
        last = transformers.trainer_utils.get_last_checkpoint("out")
        print("OFFERED", RANK, last, sorted(os.listdir(last)) if last else [], flush=True)
    result = trainer.train(resume_from_checkpoint=last)
    at("end", result.global_step)
    # Under ZeRO-3, the count of operations depends on which weights happen to be gathered.
    varying = ("runtime", "per_second", *["total_flos"] * (GIVEN.get("zero") == 3))
    log = [
        {name: value for name, value in entry.items() if not name.endswith(varying)}
        for entry in trainer.state.log_history
    ]
    return {"weights": digest(trainer.model), "step": result.global_step, "loss": result.training_loss, "log": log}


class Points(Dataset):
    def __init__(self, size, is_noisy):
        self.points = torch.randn(size, 8, generator=torch.Generator().manual_seed(size))
        self.is_noisy = is_noisy

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = torch.randn(8) * random.random() / 10 if self.is_noisy else 0
        return self.points[index] + noise, int(self.points[index].sum() > 0)


class Stream(IterableDataset):
    def __iter__(self):
        return iter([*map(Points(44, is_noisy=False).__getitem__, range(RANK, 44, SIZE))])


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        norm = nn.Identity() if GIVEN.get("strategy") else nn.BatchNorm1d(16)
        self.layers = nn.Sequential(nn.Linear(8, 16), norm, nn.Dropout(0.2), nn.Linear(16, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.automatic_optimization = not GIVEN.get("manual")
        self.seen = 0

    def configure_model(self):
        if GIVEN.get("strategy") == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def on_train_batch_start(self, batch, index):
        at("begin", self.global_step)

    def training_step(self, batch):
        at("forward", self.global_step)
        loss = nn.functional.cross_entropy(scores := self.layers(batch[0]), batch[1])
        self.seen += len(batch[1])
        self.accuracy(scores, batch[1])
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_step=True, on_epoch=True)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def on_before_optimizer_step(self, optimizer):
        at("averaged", self.global_step)

    def on_train_batch_end(self, outputs, batch, index):
        at("updated", self.global_step)
        self.log("again", outputs["loss"] + batch[0].sum())

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            at("validation", self.global_step)
        self.log("error", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]), sync_dist=True)

    def on_train_epoch_end(self):
        at("logged", self.global_step)

    def on_save_checkpoint(self, checkpoint):
        at("saved", self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.9, patience=1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "error"}}


class History(lightning.Callback):
    def __init__(self):
        self.entries = []

    def on_train_epoch_end(self, trainer, module):
        self.entries.append({name: float(value) for name, value in trainer.callback_metrics.items()})


def with_lightning():
    from lightning.pytorch import callbacks, loggers, strategies

    lightning.seed_everything(0)
    model, history, on_host = Classifier(), History(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    saving = callbacks.ModelCheckpoint("saved", monitor="error", save_last=True, enable_version_counter=False)
    given = [history, saving, callbacks.EarlyStopping("error", mode="max", patience=GIVEN.get("patience", 99))]
    if "callback" in GIVEN:
        from trainwire.lightning import ProgressCallback

        given.append(ProgressCallback(**GIVEN["callback"]))
    strategy = GIVEN.get("strategy") or ("ddp" if SIZE > 1 else "auto")
    trainer = lightning.Trainer(
        accelerator="gpu" if GIVEN.get("gpu") else "cpu",
        devices=on_host,
        num_nodes=SIZE // on_host,
        strategy=strategies.ModelParallelStrategy(SIZE, 1) if strategy == "fsdp2" else strategy,
        max_steps=STEPS,
        accumulate_grad_batches=1 if GIVEN.get("manual") else 2,
        callbacks=given,
        logger=loggers.CSVLogger("logs", flush_logs_every_n_steps=4),
        log_every_n_steps=2,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = Points(44 * SIZE, GIVEN.get("noisy", True))
    loader = (
        DataLoader(Stream(), 2) if GIVEN.get("stream") else DataLoader(data, 4, shuffle=True, **GIVEN.get("loader", {}))
    )
    last = "saved/last.ckpt" if GIVEN.get("resume") and os.path.exists("saved/last.ckpt") else None
    if GIVEN.get("resume"):
        print("OFFERED", RANK, last, flush=True)
    trainer.fit(model, loader, DataLoader(Points(8, is_noisy=False), 4), ckpt_path=last)
    at("end", trainer.global_step)
    best = os.path.basename(saving.best_model_path)
    return {
        "weights": digest(model),
        "step": trainer.global_step,
        "seen": model.seen,
        "log": history.entries,
        "best": best,
    }


outcome = with_lightning() if GIVEN["library"] == "lightning" else with_transformers()
if RANK == 0:
    print("RESULT", json.dumps(outcome), flush=True)
time.sleep(0.2)  # under torchrun, a thread of Gloo that is still busy as Python exits aborts it
