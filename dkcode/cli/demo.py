"""dkcode demo"""

import tempfile
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
from sklearn.datasets import load_sample_images

import dkcode
from dkcode.cli.encode import codes_of
from dkcode.cli.output import file_output, refuse_existing
from dkcode.plot.report import write_report

_SIDE = 8


def run(options: Namespace) -> None:
    folder = Path(options.output or tempfile.mkdtemp(prefix="dkcode-demo-")).expanduser().resolve()
    models = {
        "kmeans": dkcode.KMeans(64, random_state=0),
        "pca": dkcode.PCA(16),
        "nmf": dkcode.NMF(16, random_state=0),
        "sparse": dkcode.SparseCoding(16, radius=8, random_state=0),
        "dictionary": dkcode.DictionaryLearning(32, alpha=0.1, random_state=0),
        "kernel-kmeans": dkcode.KernelKMeans(16, n_landmarks=128, random_state=0),
    }
    data = folder / "patches.zarr"
    files = {name: (folder / f"{name}.npz", folder / f"{name}-codes.zarr") for name in models}
    report = folder / "report.html"
    for path in (data, report, *(path for pair in files.values() for path in pair)):
        refuse_existing(path, options.overwrite)

    patches = photograph_patches()
    dkcode.write_zarr(patches, data, overwrite=options.overwrite)
    print(f"Cut {len(patches):,} patches of {_SIDE} × {_SIDE} pixels from two photographs.")
    print(f"  data   {data}")
    print("The loss is a patch's mean squared error. The first run also compiles dkcode's loops.")
    for name, model in models.items():
        model_path, codes_path = files[name]
        start = time.perf_counter()
        model.fit(data)
        seconds = time.perf_counter() - start
        model.save(file_output(model_path, options.overwrite))
        dkcode.write_zarr(codes_of(model, data), codes_path, overwrite=options.overwrite)
        passes = "1 pass" if model.n_passes_ == 1 else f"{model.n_passes_} passes"
        print(f"\n{model}: loss {model.loss_:.4f}, {passes}, {seconds:.1f} s")
        print(f"  model  {model_path}\n  codes  {codes_path}", flush=True)
    page = file_output(report, options.overwrite)
    write_report(page, list(models.items()), dkcode.open_data(data), held_out=False)
    print(f"\nPictures and certificates: {report}")


def photograph_patches() -> np.ndarray:
    """Grey windows, three pixels apart, of the two photographs that scikit-learn ships."""
    grey = np.mean(load_sample_images().images, axis=-1, dtype=np.float32) / 255
    windows = np.lib.stride_tricks.sliding_window_view(grey, (_SIDE, _SIDE), axis=(1, 2))
    return windows[:, ::3, ::3].reshape(-1, _SIDE**2)
