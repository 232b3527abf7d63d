"""Fashion-MNIST (Xiao, Rasul and Vollgraf 2017, Zalando Research; MIT licence)."""

import gzip
import hashlib
import http.client
import io
import os
import urllib.request
import zlib
from pathlib import Path

from torch import Tensor

from torchlopt._files import write_atomically
from torchlopt.tasks.data.idx import read_idx
from torchlopt.tasks.images import ImageData

_DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
_MAX_DOWNLOAD_BYTES = 2**26
# Of the unpacked files, since mirrors and Debian compress them differently.
_SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def load_fashion_mnist(folder: str | os.PathLike[str] | None = None, download: bool = False) -> ImageData:
    """Images of 28x28 pixels in 10 classes. The last sixth of the training file is the validation split.

    Args:
        folder: Holds the four IDX files, plain or gzipped. By default Debian's folder, then our cache.
        download: Fetch missing files into `folder` or the cache, and verify their checksums.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "torchlopt" / "fashion-mnist"
    folders = [_DEBIAN_FOLDER, cache] if folder is None else [Path(folder).expanduser()]
    found = next((place for place in folders if not _missing(place)), None)
    if found is None:
        found = folders[-1]
        if not download:
            raise FileNotFoundError(
                f"Fashion-MNIST is not in {' or '.join(map(str, folders))} (missing: {', '.join(_missing(found))}). "
                "Install it with `apt-get install dataset-fashion-mnist`, or set the data's folder to where its IDX "
                "files are, or set its download to true."
            )
        for name in _missing(found):
            _download(name, found)
    (images, labels), test = _read_split(found, "train"), _read_split(found, "t10k")
    cut = len(labels) * 5 // 6
    return ImageData("fashion", 10, (images[:cut], labels[:cut]), (images[cut:], labels[cut:]), test)


def _find(folder: Path, name: str) -> list[Path]:
    # Some archives spell "images-idx3" as "images.idx3".
    spellings = [stem + ending for stem in (name, name.replace("-idx", ".idx")) for ending in ("", ".gz")]
    return [folder / spelling for spelling in spellings if (folder / spelling).is_file()]


def _missing(folder: Path) -> list[str]:
    return [name for name in _SHA256 if not _find(folder, name)]


def _read_split(folder: Path, prefix: str) -> tuple[Tensor, Tensor]:
    images = read_idx(_find(folder, f"{prefix}-images-idx3-ubyte")[0], rank=3)
    labels = read_idx(_find(folder, f"{prefix}-labels-idx1-ubyte")[0], rank=1)
    if images.shape != (len(labels), 28, 28) or labels.max() > 9:
        raise ValueError(
            f"The {prefix} files in {folder} are not Fashion-MNIST's: they hold images of shape {tuple(images.shape)} "
            f"and {len(labels)} labels up to {int(labels.max())}, not one label from 0 to 9 for each 28x28 image."
        )
    return images.unsqueeze(1).float().div_(255), labels.long()


def _download(name: str, folder: Path) -> None:
    url = f"{_URL}/{name}.gz"
    cure = f"Put the file in {folder} yourself, or run `apt-get install dataset-fashion-mnist`."
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            packed = response.read(_MAX_DOWNLOAD_BYTES)
        content = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(_MAX_DOWNLOAD_BYTES)
    except (OSError, EOFError, http.client.HTTPException, zlib.error) as error:
        raise OSError(f"Could not download {url} ({error}). {cure}") from None
    if hashlib.sha256(content).hexdigest() != _SHA256[name]:
        raise OSError(f"{url} does not have the published file's checksum, and was not kept. {cure}")
    write_atomically(folder / f"{name}.gz", packed)
