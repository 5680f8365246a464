"""Which environment variables describe the job, and so go with it to hosts that do not inherit them."""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Iterator, Mapping

from trainwire._boot._trainwire_ddp.settings import variables_for_workers
from trainwire._boot._trainwire_nccl import users_settings
from trainwire._net.explain.words import listing
from trainwire._net.settings import forwarded_variables
from trainwire._run.config.checks import spell

_FABRIC = r"NCCL|RCCL|GLOO|FI|OFI_NCCL|UCX|UCC|NVSHMEM"
_FOR_TRAINING = re.compile(
    rf"({_FABRIC}|TORCH|TORCHDYNAMO|TORCHINDUCTOR|PYTORCH|TRITON|XLA|JAX|KERAS"
    r"|TF_(CPP|CUDNN|DETERMINISTIC|DISABLE|ENABLE|FORCE|GPU|NUM|USE|XLA)"  # Terraform has TF_ too
    r"|CUDA|CUBLAS|CUDNN|NVTE|NVIDIA_TF32|HIP|HSA|MIOPEN|OMP"
    r"|HF|TRANSFORMERS|TOKENIZERS|ACCELERATE|FSDP|DEEPSPEED|PL|WANDB|MLFLOW)_\w+"
    r"|\w+_NUM_THREADS|PYTHON(HASHSEED|UNBUFFERED|WARNINGS|FAULTHANDLER|OPTIMIZE)"
)
_OF_THIS_MACHINE = re.compile(
    r"_(PATH|DIR|FILE|HOME|ROOT|CACHE|DEVICE|DEV|PLATFORMS?|PLATFORM_NAME|SERVICE|PORT|ADDR|ADDRESS|RANK)$"
    r"|_(DEVICES|DEVICE_IDS|DEVICE_ORDER|ARCH|PLACES|VERSION|BUILD|IFNAME|IFACE|HCA|GID_INDEX|SOCKET_FAMILY)(_|$)"
    r"|_(HOSTID|COMM_ID|PROCESS_ID)$"
)
_LOCAL_VALUE = re.compile(r"(^|[\s=:,])(~|\.{1,2})?/(?!/)|^(file|sqlite):|//(localhost|127\.|\[::1\])")
_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH|HEADERS?|(API)?KEY)(_|$)")
_SECRET_VALUE = re.compile(r"://\S*[@?]")
_TOKEN = re.compile(r"(?!TRAINWIRE_|RAY_)(\w+_)?(TOKEN|SECRET|PASSWORD|(API_?|SECRET_|ACCESS_)KEY|ACCESS_KEY_ID)")
# The script's own variables may have any name, so more is taken for a secret.
_OWN_SECRET = re.compile(r"TOKEN(?!S|IZ)|SECRET|PASSW|(^|_)(PASS|PWD?|PAT|PIN|DSN|SALT|COOKIE|WEBHOOK)(_|$)|KEYS?$")
_RANDOM_TEXT = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z\d]{20}|(?=[a-z]*[A-Z])[A-Za-z]{24}|[\da-f]{8}(-[\da-f]{4}){3}")
_OF_EVERY_HOST = re.compile(
    r"_|HOME|USER|LOGNAME|HOST(NAME)?|SHELL|SHLVL|(OLD)?PWD|LANG(UAGE)?|TZ|(COLOR)?TERM|DISPLAY|COLUMNS|LINES|EDITOR"
    r"|PAGER|TMP(DIR)?|TEMP|\w*_PROXY|(MAN|INFO|C|LIBRARY_|CLASS)?PATH|VIRTUAL_ENV\w*|PYTHON\w*|CC|CXX|TF_CONFIG"
    r"|\w*_VISIBLE_DEVICES|((LOCAL|NODE|GROUP|ROLE|CROSS)_)?(RANK|WORLD_SIZE)|JOB_COMPLETION_INDEX"
    r"|(MASTER|LC|LD|DYLD|SSH|XDG|DBUS|CONDA|UV|PIP|TRAINWIRE|RAY|TORCHELASTIC|PET|SLURM|PBS|LSB|OMPI|PMIX?|SM"
    r"|KUBERNETES|SKYPILOT)_\w+"
)
_MAX_OWN_VALUE = 1000


def training_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The settings for training. None is a secret, or names this machine's files, devices, interfaces or rank."""
    return {
        name: value
        for name, value in environ.items()
        if _FOR_TRAINING.fullmatch(name)
        and value.isprintable()
        and not (_OF_THIS_MACHINE.search(name) or _LOCAL_VALUE.search(value))
        and not (_SECRET.search(name) or _SECRET_VALUE.search(value))
    }


def script_variables(environ: Mapping[str, str], words: Container[str]) -> dict[str, str]:
    """The plain settings that the project's code names among its `words`, such as LR."""
    return {
        name: value
        for name, value in environ.items()
        if name in words
        and not (_OF_EVERY_HOST.fullmatch(name.upper()) or _FOR_TRAINING.fullmatch(name))
        and value.isprintable()
        and len(value) <= _MAX_OWN_VALUE
        and not _LOCAL_VALUE.search(value.removeprefix("./"))
        and not may_hold_secret(name, value)
    }


def may_hold_secret(name: str, value: str) -> bool:
    is_named_so = _SECRET.search(name.upper()) or _OWN_SECRET.search(name.upper())
    return bool(is_named_so or _SECRET_VALUE.search(value) or _RANDOM_TEXT.search(value))


def job_variables(environ: Mapping[str, str], words: Container[str]) -> dict[str, str]:
    return training_variables(environ) | script_variables(environ, words)


def offered_variables(environ: Mapping[str, str], words: Container[str] = ()) -> dict[str, str]:
    """With trainwire's own, which a detached run's supervisor reads on the first host."""
    return job_variables(environ, words) | forwarded_variables(environ) | variables_for_workers(environ)


def with_offered(environ: Mapping[str, str], offered: Mapping[str, str]) -> dict[str, str]:
    """On a host. What its administrator has set stays, also in nccl.conf, which a variable would override."""
    configured = users_settings(environ)
    return {name: value for name, value in offered.items() if name not in configured} | dict(environ)


def own_variables(environ: Mapping[str, str]) -> dict[str, str | None]:
    """What a host tells the driver: its settings, and only the names of its other variables."""
    every = {name: value for name, value in {**users_settings(environ), **environ}.items() if name.isascii()}
    return {**dict.fromkeys(every), **job_variables(every, every)}


def describe_unsent(
    environ: Mapping[str, str],
    given: Collection[str],
    by_host: Mapping[str, Mapping[str, str | None]],
    words: Container[str] = (),
) -> Iterator[str]:
    """A line for what hosts lack, and one for what they set otherwise. `given`: the names that the user passes on."""
    settings, forwarded = job_variables(environ, words), forwarded_variables(environ)
    withheld = [
        name
        for name, value in environ.items()
        if value and name not in settings and name not in forwarded and _may_be_missed(name, value, words)
    ]
    lacking = {host: {name for name in withheld if name not in own} for host, own in by_host.items()}
    differing = {
        host: {name for name, value in settings.items() if own.get(name, value) != value}
        for host, own in by_host.items()
    }
    for found, text in ((lacking, "set here but not on {}"), (differing, "set otherwise on {}, and left so")):
        if names := sorted(set().union(*found.values()).difference(given)):
            hosts = listing([host for host in found if found[host].intersection(names)])
            verb = "is" if len(names) == 1 else "are"
            yield f"{', '.join(names)} {verb} {text.format(hosts)}. To send yours, use {_how_to_send(names[0])}"


def _may_be_missed(name: str, value: str, words: Container[str]) -> bool:
    if name in words and not _OF_EVERY_HOST.fullmatch(name.upper()):
        return True
    is_for_fabric = re.match(rf"({_FABRIC})_", name) and not name.endswith(("_VERSION", "_HOME", "_ROOT"))
    return bool(is_for_fabric or _TOKEN.fullmatch(name) or (_FOR_TRAINING.match(name) and _SECRET_VALUE.search(value)))


def _how_to_send(name: str) -> str:
    return f"--env {name}" if spell("env_vars") == "--env" else "`env_vars` in RunConfig(worker_runtime_env)"
