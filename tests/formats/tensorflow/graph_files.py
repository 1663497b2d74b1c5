"""The fixtures of the graph readers, and functions that build or modify their files."""

import io
import itertools
from pathlib import Path

from google.protobuf import text_format

from layerserve.formats import LoadLimits, find_model_files
from layerserve.formats.containers.files import ModelFile
from layerserve.formats.containers.limits import LimitTracker
from layerserve.formats.tensorflow.checkpoint import read_index_table
from layerserve.formats.tensorflow.crc32c import compute_masked_crc32c
from layerserve.formats.tensorflow.schemas import MESSAGE_CLASSES
from tests.fixtures import list_fixture_cases

GRAPH_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "graph_containers"
GRAPH_CASES = list_fixture_cases(GRAPH_DIRECTORY)
INDEX_NAME = "variables/variables.index"
SHARD_NAME = "variables/variables.data-00000-of-00001"


def read_graph_files(case_name):
    paths = find_model_files(GRAPH_DIRECTORY / case_name)
    return {name: path.read_bytes() for name, path in paths.items() if name != "case.json" and path.suffix != ".npz"}


def build_frozen_graph(text):
    """Return the files of the GraphDef in protobuf `text`."""
    return {"graph.pb": text_format.Parse(text, MESSAGE_CLASSES["Graph"]()).SerializeToString()}


def edit_saved_model(case_name, edit_meta_graph):
    """Return the files of a case after `edit_meta_graph` has modified its last meta graph."""
    files = read_graph_files(case_name)
    saved_model = MESSAGE_CLASSES["SavedModel"].FromString(files["saved_model.pb"])
    edit_meta_graph(saved_model.meta_graphs[-1])
    return files | {"saved_model.pb": saved_model.SerializeToString()}


def encode_varints(*numbers):
    content = bytearray()
    for number in numbers:
        while number >= 0x80:
            content.append(number & 0x7F | 0x80)
            number >>= 7
        content.append(number)
    return bytes(content)


def write_index_table(table, entries_per_block=4):
    """Return a checkpoint index with the keys and values of `table`, and valid checksums."""
    content = bytearray()

    def append_block(items):
        block = b"".join(encode_varints(0, len(key), len(value)) + key + value for key, value in items) + bytes(4)
        handle = encode_varints(len(content), len(block))
        content.extend(block + b"\0" + compute_masked_crc32c(block + b"\0").to_bytes(4, "little"))
        return handle

    items = iter(table.items())
    blocks = iter(lambda: list(itertools.islice(items, entries_per_block)), [])
    index_handle = append_block([(block[-1][0], append_block(block)) for block in blocks])
    return bytes(content) + (bytes(2) + index_handle).ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")


def parse_index_table(content):
    return read_index_table(ModelFile("index", len(content), lambda: io.BytesIO(content), LimitTracker(LoadLimits())))
