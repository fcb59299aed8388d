"""Train MACE with the settings of its README and print its test errors, for comparison with `egnn-calc train`.

    python benchmarks/mace_training.py TRAIN TEST EPOCHS

MACE has no time budget, so choose EPOCHS to fill the time. It runs in float32, which is its faster mode.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ase.io


def main(train: str, test: str, epochs: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, path in ("train", train), ("test", test):
            frames = ase.io.read(path, ":")
            for frame in frames:
                frame.info = {"REF_energy": frame.get_potential_energy()}
                frame.arrays["REF_forces"] = frame.get_forces()
                frame.calc = None
            ase.io.write(Path(folder, f"{name}.xyz"), frames)
        options = {
            "name": "peer",
            "train_file": "train.xyz",
            "test_file": "test.xyz",
            "valid_fraction": 0.05,
            "E0s": "average",
            "model": "MACE",
            "hidden_irreps": "128x0e + 128x1o",
            "r_max": 5.0,
            "batch_size": 10,
            "max_num_epochs": epochs,
            "start_stage_two": int(0.8 * int(epochs)),
            "ema_decay": 0.99,
            "default_dtype": "float32",
            "error_table": "PerAtomMAE",
            "device": "cpu",
        }
        flags = [f"--{key}={value}" for key, value in options.items()] + ["--stage_two", "--ema", "--amsgrad"]
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "mace.cli.run_train", *flags], cwd=folder, check=True)
        print(f"{(time.perf_counter() - began) / 60:.1f} minutes")


if __name__ == "__main__":
    main(*sys.argv[1:])
