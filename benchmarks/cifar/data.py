"""CIFAR-100 (Krizhevsky, 2009), read from its binary version."""

import hashlib
import tarfile
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

import numpy as np

URL = "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz"
MD5 = "03b5dce01913d631647c71ecec9e9cb8"
CACHE = Path.home() / ".cache" / "sam_optax" / "cifar-100-binary"
FILES = "train.bin", "test.bin"
RECORD = 2 + 3 * 32 * 32  # A coarse label, a fine label, and the red, green and blue planes.

Images = tuple[np.ndarray, np.ndarray]  # Bytes of shape (count, 32, 32, 3), and their labels.


class Splits(NamedTuple):
    train: Images
    validation: Images
    test: Images


def load(folder: Path | None, train_size: int | None, validate: bool) -> Splits:
    """The first `train_size` images train, and up to 5,000 of the others validate.

    With `validate`, a fiftieth at least is kept from training. With no `folder`, it downloads.
    """
    folder = folder or download(CACHE)
    (images, labels), test = (read(folder / name) for name in FILES)
    size = len(labels) if train_size is None else train_size
    if not 0 < size <= len(labels):
        raise ValueError(f"The training size is {size}, but {folder} has {len(labels)} images.")
    if validate:
        size = min(size, len(labels) - max(1, len(labels) // 50))
    return Splits(
        (images[:size], labels[:size]), (images[size:][-5000:], labels[size:][-5000:]), test
    )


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
        except OSError as error:
            raise OSError(f"Could not download {URL}: {error}. {fix}") from error
        if hashlib.md5(archive.read_bytes()).hexdigest() != MD5:
            raise ValueError(f"The download of {URL} has the wrong checksum. {fix}")
        with tarfile.open(archive) as contents:
            for name in FILES:
                contents.extract(f"cifar-100-binary/{name}", drafts, filter="data")
                Path(drafts, "cifar-100-binary", name).replace(folder / name)
    return folder
