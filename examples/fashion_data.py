"""Finds or fetches Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence)."""

import gzip
import hashlib
import math
import struct
import urllib.request
import zlib
from pathlib import Path

import numpy as np

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CACHE_FOLDER = Path.home() / ".cache" / "trainwire" / "fashion-mnist"
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"

# SHA-256 of the unpacked files, since copies are compressed in different ways.
CHECKSUMS = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def load(folder: Path | None = None) -> dict[str, np.ndarray]:
    """The arrays train_images, train_labels, test_images and test_labels. Exits with the cause if it cannot."""
    if folder is None:
        folder = DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else download(URL, CACHE_FOLDER)
    keys = ("train_images", "train_labels", "test_images", "test_labels")
    return {key: _read_idx(folder, name) for key, name in zip(keys, CHECKSUMS, strict=True)}


def download(url: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, checksum in CHECKSUMS.items():
        target = folder / f"{name}.gz"
        if target.exists():
            continue
        print(f"Downloading {url}{target.name}", flush=True)
        try:
            with urllib.request.urlopen(url + target.name, timeout=30) as response:
                packed = response.read()
            if hashlib.sha256(gzip.decompress(packed)).hexdigest() != checksum:
                raise OSError("its checksum is wrong")
        except (OSError, EOFError, zlib.error) as error:
            advice = "Install Debian's dataset-fashion-mnist, or pass --data FOLDER."
            raise SystemExit(f"Cannot download {target.name}: {error}. {advice}") from None
        draft = target.with_suffix(".part")
        draft.write_bytes(packed)
        draft.replace(target)
    return folder


def _read_idx(folder: Path, name: str) -> np.ndarray:
    path = next((path for path in (folder / f"{name}.gz", folder / name) if path.is_file()), None)
    if path is None:
        raise SystemExit(f"{folder} holds neither {name}.gz nor {name}.")
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        if data[:3] != b"\0\0\x08":
            raise ValueError("it is not an IDX file of bytes")
        shape = struct.unpack_from(f"!{data[3]}I", data, 4)
        return np.frombuffer(data, np.uint8, math.prod(shape), 4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise SystemExit(f"Cannot read {path}: {error}.") from None
