import functools
import gzip
import hashlib
import http.server
import struct
import threading

import pytest
import torch

from torchlopt import tasks
from torchlopt.tasks import fashion_mnist

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def idx(*shape, fill=None):
    content = (torch.arange(torch.Size(shape).numel()) % 10).tolist() if fill is None else [fill] * shape[0]
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape) + bytes(content)


FILES = {
    IMAGES: idx(12, 28, 28),
    LABELS: idx(12),
    "t10k-images-idx3-ubyte": idx(3, 28, 28),
    "t10k-labels-idx1-ubyte": idx(3),
}


def write(folder, files=FILES, name=str, pack=bytes):
    folder.mkdir(exist_ok=True)
    for key, content in files.items():
        (folder / name(key)).write_bytes(pack(content))
    return folder


def test_the_digits_are_scikit_learns_in_disjoint_splits():
    from sklearn.datasets import load_digits

    data, original = tasks.load_digits(), load_digits()
    ours = [
        (*(16 * image).flatten().tolist(), int(label))
        for split in data[2:]
        for image, label in zip(*split, strict=True)
    ]
    assert sorted(ours) == sorted((*row, label) for row, label in zip(original.data, original.target, strict=True))


def test_debians_fashion_mnist_is_the_published_one():
    if not fashion_mnist._DEBIAN_FOLDER.exists():
        pytest.skip("apt-get install dataset-fashion-mnist")
    data = tasks.load_fashion_mnist()
    assert torch.cat([data.train[1], data.valid[1]]).bincount().tolist() == [6000] * 10
    assert (data.train[0].shape, len(data.test[1])) == ((50_000, 1, 28, 28), 10_000)
    assert float(data.train[0].mean()) == pytest.approx(0.286, abs=0.001)
    for name, digest in fashion_mnist._SHA256.items():
        assert (
            hashlib.sha256(gzip.decompress((fashion_mnist._DEBIAN_FOLDER / f"{name}.gz").read_bytes())).hexdigest()
            == digest
        )


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        (str, bytes),
        ("{}.gz".format, gzip.compress),
        ("{}.gz".format, bytes),
        (lambda key: key.replace("-idx", ".idx"), bytes),
    ],
)
def test_a_folder_of_idx_files_is_read_however_it_was_unpacked(tmp_path, name, pack):
    data = tasks.load_fashion_mnist(write(tmp_path, name=name, pack=pack))
    assert (data.train[1].tolist(), data.valid[1].tolist()) == (list(range(10)), [0, 1])
    assert float(data.test[0][1, 0, 2, 3]) == pytest.approx((784 + 56 + 3) % 10 / 255)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (IMAGES, FILES[IMAGES][:-1], f"{IMAGES}. It is truncated"),
        (IMAGES, gzip.compress(FILES[IMAGES])[:-20], f"{IMAGES}. It is truncated"),
        (IMAGES, b"", "truncated"),
        (IMAGES, FILES[IMAGES] + b"x", "bytes past its end"),
        (IMAGES, b"<html>404</html>", "not an IDX file"),
        (IMAGES, FILES[LABELS], "not an IDX file of bytes with 3 axes"),
        (IMAGES, struct.pack(">4B3I", 0, 0, 8, 3, 2**31, 28, 28), "claims the shape"),
        (LABELS, idx(11), "not Fashion-MNIST's"),
        (LABELS, idx(12, fill=25), "labels up to 25"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_idx_file_is_named(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        tasks.load_fashion_mnist(write(tmp_path, FILES | {name: content}))


def test_missing_data_says_how_to_get_it(tmp_path):
    with pytest.raises(FileNotFoundError, match=f"missing: {IMAGES}.*apt-get install dataset-fashion-mnist"):
        tasks.load_fashion_mnist(tmp_path / "nowhere")
    assert not list(tmp_path.iterdir())


def test_a_download_is_kept_only_if_its_checksum_is_right(tmp_path, monkeypatch):
    served = write(tmp_path / "served", name="{}.gz".format, pack=gzip.compress)
    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(fashion_mnist, "_URL", f"http://127.0.0.1:{server.server_port}")
        try:
            with pytest.raises(OSError, match="checksum"):
                tasks.load_fashion_mnist(tmp_path / "data", download=True)
            assert not (tmp_path / "data").exists()
            monkeypatch.setattr(
                fashion_mnist, "_SHA256", {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
            )
            assert len(tasks.load_fashion_mnist(tmp_path / "data", download=True).test[1]) == 3
        finally:
            server.shutdown()
    assert len(tasks.load_fashion_mnist(tmp_path / "data").train[1]) == 10
