"""The fixture models from which the fuzzers derive their files, each with valid inputs."""

from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from layerserve.formats import read_model
from layerserve.formats.tensorflow.schemas import MESSAGE_CLASSES
from tests.fixtures import graph_models, list_fixture_cases
from tests.formats.model_files import extract_zip

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures"


class SeedModel(NamedTuple):
    name: str
    files: dict[str, bytes]
    inputs: list  # in the model's order


def list_seed_loaders(directory_name):
    """Return, for each seed in a directory of fixtures, a function that returns its SeedModel."""
    if directory_name != "graph_models":
        return [partial(load_case, case) for case in list_fixture_cases(FIXTURES_DIRECTORY / directory_name)]
    names = sorted(path.stem for path in graph_models.DIRECTORY.glob("*.zip"))
    return [partial(_load_signature, name, key) for name in names for key in graph_models.load_calls(name)]


@cache
def load_case(case):
    return SeedModel(case.name, {name: path.read_bytes() for name, path in case.files.items()}, case.inputs)


@cache
def _load_signature(model_name, signature_name):
    """Return a SavedModel with only the signature `signature_name`, so that a mutation changes what is predicted."""
    files = extract_zip(graph_models.get_model_path(model_name).read_bytes())
    inputs = graph_models.load_calls(model_name)[signature_name][0].inputs
    arrays = [inputs[key] for key in sorted(inputs)]
    if "saved_model.pb" not in files:  # the other formats have one signature
        return SeedModel(model_name, files, arrays)
    files = {name: content for name, content in files.items() if name == "saved_model.pb" or "/" in name}
    saved_model = MESSAGE_CLASSES["SavedModel"].FromString(files["saved_model.pb"])
    meta_graph = saved_model.meta_graphs[-1]
    for name in set(meta_graph.signature_def) - {signature_name, "__saved_model_init_op"}:
        del meta_graph.signature_def[name]
    used_names = read_model(files | {"saved_model.pb": saved_model.SerializeToString()}).graph.functions
    functions = meta_graph.graph_def.library.function
    for index, function in reversed(list(enumerate(functions))):
        if function.signature.name not in used_names and "restore" not in function.signature.name:
            del functions[index]
    files["saved_model.pb"] = saved_model.SerializeToString(deterministic=True)
    return SeedModel(f"{model_name}/{signature_name}", files, arrays)
