"""Run every sh and python block of README.md and docs/, except those that follow the line `<!-- not run -->`.

The blocks of a page run in order and share their variables. They run in a new directory that contains the files of
`layerserve example`. Port 8501 is replaced with the port of a new server that has `digits` and an empty store.
"""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from layerserve.cli import main
from tests.conformance import EXTERNAL_CASES_DIRECTORY
from tests.docs.pages import MANUAL_PAGES, REPOSITORY_ROOT, parse_code_blocks


def run_code_blocks(blocks, working_directory, start_server):
    """Run `blocks` in `working_directory`, and assert that they succeed. Skip the test if a program is missing."""
    blocks_json = json.dumps(blocks)
    missing_programs = [name for name in ("curl", "jq") if f"{name} " in blocks_json and not shutil.which(name)]
    if missing_programs:
        pytest.skip(f"needs {missing_programs}")
    main(["example", str(working_directory)])
    (working_directory / "service").symlink_to(REPOSITORY_ROOT / "service")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if ":8501" in blocks_json or "layerserve push" in blocks_json:
        server = start_server()
        blocks_json = blocks_json.replace(":8501", f":{server.port}")
        environment["LAYERSERVE_URL"] = server.url
    # Use a subprocess, because an example may register layers or modify other global state.
    command = [sys.executable, Path(__file__).with_name("run_blocks.py")]
    result = subprocess.run(
        command, input=blocks_json, cwd=working_directory, env=environment, text=True, capture_output=True, timeout=600
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-3000:]


def find_image_recipe_blocks():
    """Return the sh blocks that use `photos/`, from the one page that trains the model in `mobilenet/` on them."""
    blocks_by_page = {}
    for page in MANUAL_PAGES:
        all_blocks = parse_code_blocks(page, include_skipped=True)
        blocks = [block for block in all_blocks if block.language == "sh" and "photos" in block.code]
        if any("mobilenet" in block.code for block in blocks):
            blocks_by_page[page.name] = blocks
    assert len(blocks_by_page) == 1, (
        f"expected one page with an sh block that contains 'mobilenet' and 'photos', got {list(blocks_by_page)}"
    )
    [blocks] = blocks_by_page.values()
    return blocks


def write_shape_image(path, shape, rng):
    """Write an image of a light `shape`, "ellipse" or "rectangle", at a random offset on a dark background."""
    image = Image.new("RGB", (320, 240), tuple(rng.choices(range(100), k=3)))
    offset = rng.randrange(100)
    draw_shape = getattr(ImageDraw.Draw(image), shape)
    draw_shape([offset, offset, offset + 150, offset + 120], fill=tuple(rng.choices(range(150, 256), k=3)))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.mark.parametrize("page", [page for page in MANUAL_PAGES if parse_code_blocks(page)], ids=lambda page: page.stem)
def test_page_examples_succeed(page, tmp_path, start_server):
    run_code_blocks(parse_code_blocks(page), tmp_path / "work", start_server)


@pytest.mark.parametrize("case_name", ["tfjs-nsfwjs-mobilenet-v2-uint8", "h5-teachable-machine-image"])
def test_image_recipe_with_published_model_predicts_correct_class(case_name, tmp_path, start_server):
    blocks = find_image_recipe_blocks()  # Before the skip, so that a missing recipe fails on every machine.
    case_directory = EXTERNAL_CASES_DIRECTORY / "public" / case_name
    if not case_directory.is_dir():
        pytest.skip("needs the published models")
    working_directory = tmp_path / "work"
    ignore_case_files = shutil.ignore_patterns("case.json", "io.npz")
    shutil.copytree(case_directory, working_directory / "mobilenet", ignore=ignore_case_files)
    rng = random.Random(0)
    for shape in ("ellipse", "rectangle"):
        for index in range(40):
            write_shape_image(working_directory / f"photos/{shape}/{index}.jpg", shape, rng)
    write_shape_image(working_directory / "photo.jpg", "rectangle", rng)

    run_code_blocks(blocks, working_directory, start_server)

    [[top_prediction]] = json.loads((working_directory / "answer.json").read_text())["predictions"]
    assert top_prediction["label"] == "rectangle"
