"""What a worker has started with, as far as all replicas should have it alike."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import Any

from .._trainwire_stacks import is_users
from .files import checksum_of

_LIBRARIES = ("torch", "numpy", "transformers", "accelerate", "peft", "trl", "lightning", "pytorch_lightning")
_MORE_LIBRARIES = ("datasets", "tokenizers", "deepspeed", "bitsandbytes", "torchvision", "timm", "flash_attn")
_MOST_MODULES = 500
_OPTION = re.compile(r"-{0,2}([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
# These differ by rank on purpose, or must not be shown.
_OWN = re.compile(
    r"rank|seed|port|node|host|device|gpu|worker|thread|shard|part|index|(^|[_.-])id|verbose|log|key|token$|secret|pass",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?[\d.]{1,12}(e[-+]?\d+)?|true|false", re.IGNORECASE)


def describe_start(torch: Any, configs: dict[str, str], sources: dict[str, str]) -> dict[str, str]:
    found = {
        f"the version of {name}": _release(name) for name in (*_LIBRARIES, *_MORE_LIBRARIES) if name in sys.modules
    }
    found["the default dtype"] = str(torch.get_default_dtype())
    found.update({f"the content of {name}": text for name, text in configs.items()})
    found.update(_options(sys.argv[1:]))
    files = {
        name: vars(module).get("__file__") for name, module in list(sys.modules.items()) if type(module) is type(sys)
    }
    own = [
        (name, file)
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and is_users(file)
    ]
    for name, file in own[:_MOST_MODULES]:
        with contextlib.suppress(OSError):
            shown = os.path.basename(file) if name == "__main__" else name
            found[f"the code of {shown}"] = sources.get(file) or checksum_of(file)
    return found


def _release(name: str) -> str:
    """A build for another device is the same code."""
    return str(vars(sys.modules[name]).get("__version__", "")).partition("+")[0]


def _options(words: list[str]) -> dict[str, str]:
    """Only numbers: a text is mostly a path, and may be a secret."""
    found = {}
    for number, word in enumerate(words):
        if (option := _OPTION.fullmatch(word)) and not _OWN.search(option[1]) and (option[2] or word.startswith("-")):
            value = option[2] or "".join(words[number + 1 : number + 2])
            if _NUMBER.fullmatch(value):
                found[f"the option {word.partition('=')[0]}"] = value
    return found
