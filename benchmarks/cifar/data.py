"""CIFAR-100 (Krizhevsky, 2009), read from its binary version."""

import hashlib
import http.client
import tarfile
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.cifar.train import SMALL_TRAIN_SIZE, Images, Settings

URL = "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz"
MD5 = "03b5dce01913d631647c71ecec9e9cb8"
CACHE = Path.home() / ".cache" / "sam_optax" / "cifar-100-binary"
FILES = "train.bin", "test.bin"
RECORD = 2 + 3 * 32 * 32  # A coarse label, a fine label, and the red, green and blue planes.


class Splits(NamedTuple):
    train: Images
    validation: Images
    test: Images


def load(folder: Path | None, settings: Settings, train_size: int | None = None) -> Splits:
    """The first `train_size` images train, and up to 5,000 of the others validate.

    The recommended call keeps a fiftieth at least from training. With no `folder`, it downloads.
    """
    folder = folder or download(CACHE)
    (images, labels), test = (read(folder / name) for name in FILES)
    count = len(labels)
    size = train_size or (min(SMALL_TRAIN_SIZE, count) if settings.model == "small" else count)
    if size > count:
        raise ValueError(f"--train-size is {size}, but {folder / FILES[0]} has {count} images.")
    if settings.method == "recommended":
        size = min(size, count - max(1, count // 50))
    if size < settings.batch_size:
        raise ValueError(f"{size} training images are less than a batch. Lower --batch-size.")
    validation = images[size:][-5000:], labels[size:][-5000:]
    return Splits((images[:size], labels[:size]), validation, test)


def read(path: Path) -> Images:
    fix = f"Unpack {URL} again, and pass the folder that holds {' and '.join(FILES)}."
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. {fix}")
    content = np.fromfile(path, np.uint8)
    if not content.size or content.size % RECORD:
        raise ValueError(f"{path} is cut short: its records must be of {RECORD} bytes. {fix}")
    records = content.reshape(-1, RECORD)
    if records[:, 1].max() >= 100:
        raise ValueError(f"{path} is not CIFAR-100: it has labels above 99. {fix}")
    images = records[:, 2:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images), records[:, 1].astype(np.int32)


def download(folder: Path) -> Path:
    """Fills `folder` from the authors' archive, unless it has the files already."""
    if all((folder / name).is_file() for name in FILES):
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Downloading {URL} (161 MiB) to {folder}")
    fix = "Try again, or unpack a copy yourself and pass its folder as --data."
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        archive = Path(drafts, "archive")
        try:
            with urllib.request.urlopen(URL, timeout=60) as response:
                archive.write_bytes(response.read())
        except (OSError, http.client.HTTPException) as error:
            raise OSError(f"Could not download {URL}: {error}. {fix}") from error
        if hashlib.md5(archive.read_bytes()).hexdigest() != MD5:
            raise ValueError(f"The download of {URL} has the wrong checksum. {fix}")
        with tarfile.open(archive) as contents:
            for name in FILES:
                contents.extract(f"cifar-100-binary/{name}", drafts, filter="data")
                Path(drafts, "cifar-100-binary", name).replace(folder / name)
    return folder
