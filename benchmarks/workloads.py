"""The benchmark data, built once, mostly from Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

import gzip
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import scipy.sparse

CACHE = Path(os.environ.get("DKCODE_BENCHMARK_DATA", Path(__file__).parent / "data"))
FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def images():
    """70,000 × 784, float32 in [0, 1]."""
    files = [FASHION / f"{part}-images-idx3-ubyte.gz" for part in ("train", "t10k")]
    pixels = [np.frombuffer(gzip.decompress(f.read_bytes()), np.uint8, offset=16) for f in files]
    return np.concatenate(pixels).reshape(-1, 784).astype(np.float32) / 255


def cut_patches(pictures, n_rows, seed):
    """Random 8 × 8 windows from the central 20 × 20 of each picture."""
    centres = pictures.reshape(-1, 28, 28)[:, 4:24, 4:24]
    windows = np.lib.stride_tricks.sliding_window_view(centres, (8, 8), axis=(1, 2))
    rng = np.random.default_rng(seed)
    places = tuple(rng.integers(size, size=n_rows) for size in windows.shape[:3])
    return windows[places].reshape(n_rows, 64)


def patches():
    return cut_patches(images(), 2_000_000, 0)


def unit_patches():
    """200,000 patches, each centred; those longer than 0.1, scaled to length one."""
    rows = cut_patches(images(), 200_000, 0)
    rows -= rows.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return (rows / np.maximum(lengths, 0.1))[lengths[:, 0] > 0.1]


def embeddings():
    """250,037 × 384: the token vectors of a multilingual model (Reimers and Gurevych, 2020)."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    model = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    with safe_open(hf_hub_download(model, "model.safetensors"), "np") as weights:
        return weights.get_tensor("embeddings.word_embeddings.weight")


def documents(n_rows, width=30_000, n_entries=100, n_topics=50):
    """Synthetic word weights in CSR form. Each row mixes two topics of Zipf-like frequencies."""
    path = CACHE / f"documents-{n_rows}-{width}-{n_entries}.npz"
    if not path.exists():
        rng, stretch = np.random.default_rng(0), width // n_entries
        # One word from each stretch of the vocabulary gives every row the same count.
        words = rng.random((n_topics, n_entries, stretch)).argsort(axis=2).astype(np.int32)
        columns = np.empty((n_rows, n_entries), np.int32)
        topics = (n_topics * rng.random((2, n_rows)) ** 2).astype(int)
        shares = rng.random(n_rows) ** 2 / 2
        for place in range(n_entries):
            topic = np.where(rng.random(n_rows) < shares, *topics)
            rank = (stretch ** rng.random(n_rows) ** 2).astype(int) - 1
            columns[:, place] = place * stretch + words[topic, place, rank]
        values = np.log1p(rng.geometric(0.5, columns.size), dtype=np.float32)
        starts = np.arange(n_rows + 1, dtype=np.int32) * n_entries
        rows = scipy.sparse.csr_array((values, columns.ravel(), starts), shape=(n_rows, width))
        CACHE.mkdir(parents=True, exist_ok=True)
        scipy.sparse.save_npz(path, rows, compressed=False)
    return scipy.sparse.load_npz(path)


def load(name, mmap_mode=None):
    """Return "images", "patches", "unit_patches" or "embeddings" in memory."""
    path = CACHE / f"{name}.npy"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        makers = {make.__name__: make for make in (images, patches, unit_patches, embeddings)}
        np.save(path, makers[name]())
    return np.load(path, mmap_mode)


def stored(name, chunk_bytes=2**25):
    """Return the path of the same rows in a zstd zarr store."""
    import zarr

    path = CACHE / f"{name}-{chunk_bytes}.zarr"
    if not path.exists():
        rows, partial = load(name), path.with_suffix(".partial")
        chunks = (chunk_bytes // rows[0].nbytes, rows.shape[1])
        zarr.create_array(partial, data=rows, chunks=chunks, overwrite=True)
        partial.rename(path)
    return path


def rows_for(name, warm_up):
    """All rows, or enough of them to warm a system up."""
    rows = load(name)
    return rows[: 2**23 // rows.shape[1] // 2].copy() if warm_up else rows


def as_dask(rows):
    """The rows in memory, in chunks of 32 MB, as dask-ml needs them."""
    import dask.array as da

    return da.from_array(rows, (2**25 // rows[0].nbytes, -1)).persist()


def patch_store(gigabytes):
    """Return the path of a zstd zarr store of patches, in chunks of 32 MB."""
    import zarr

    path = CACHE / f"patches-{gigabytes}GB.zarr"
    if not path.exists():
        pictures, chunk = load("images"), 125_000
        n_rows = int(gigabytes * 1e9 / 256)
        partial = path.with_suffix(".partial")
        store = zarr.create_array(
            partial, shape=(n_rows, 64), chunks=(chunk, 64), dtype="float32", overwrite=True
        )

        def write(start):
            size = min(chunk, n_rows - start)
            store[start : start + size] = cut_patches(pictures, size, start)

        with ThreadPoolExecutor() as pool:
            list(pool.map(write, range(0, n_rows, chunk)))
        partial.rename(path)
    return path


def mean_loss(rows, centres):
    """Score any system's centres in float64, with none of dkcode's code."""
    centres = np.asarray(centres, np.float64)
    norms, total = (centres**2).sum(axis=1), 0.0
    for start in range(0, len(rows), 4096):
        part = rows[start : start + 4096].astype(np.float64)
        total += (norms - 2 * part @ centres.T).min(axis=1).sum() + (part**2).sum()
    return total / len(rows)
