"""Builds the benchmark models that are missing. Every suite does this for the models that it uses."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import BUILD_DIRECTORY, REPOSITORY_ROOT
from benchmarks.contenders import add_models_option, create_parser, create_peer

MODEL_DIRECTORY = BUILD_DIRECTORY / "models"
# The engine's block sizes and cost models are tuned on these. model_builder.py also defines held-out models.
MAIN_MODELS = ("mlp", "wide_mlp", "mnist", "bilstm", "transformer", "unet", "mobilenet", "resnet50")
HTTP_MODELS = ("mlp", "mnist", "mobilenet")


def get_model_path(name: str, suffix: str = ".keras") -> Path:
    return MODEL_DIRECTORY / f"{name}{suffix}"


def build_missing_models(*names: str) -> None:
    """Build each model that has no files yet, in a process of its own to limit memory use."""
    for name in names:
        if all(get_model_path(name, suffix).exists() for suffix in (".savedmodel", ".npz")):  # the .npz is written last
            continue
        print(f"Building {get_model_path(name)}", file=sys.stderr)
        builder = create_peer("model builder")
        command = [builder.python, "-m", "benchmarks.model_builder", name]
        result = subprocess.run(command, cwd=REPOSITORY_ROOT, env=builder.environment, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f'{result.stderr}building model "{name}" failed with status {result.returncode}')


def load_examples(name: str, row_count: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return `row_count` inputs of model `name` and Keras's outputs for them, repeating the stored rows as needed."""
    with np.load(get_model_path(name, ".npz")) as arrays:
        row_indices = np.arange(row_count) % len(arrays["x"])
        return arrays["x"][row_indices], arrays["y"][row_indices]


def main() -> None:
    parser = create_parser(__doc__)
    add_models_option(parser, MAIN_MODELS)
    build_missing_models(*parser.parse_args().models)


if __name__ == "__main__":
    main()
