"""The Python names and keywords that the manual shows. Renaming one breaks users' programs."""

import dataclasses
import importlib
import inspect
import operator

import pytest

import layerserve
from tests.fixtures import get_fixture_case

PUBLIC_NAMES = {
    "layerserve": """load Model Callback Layer layer lambda_function register_lambda_constants
        LayerserveError ModelError UnsupportedError InputError DivergedError LimitError
        Layer.integer Layer.integers Layer.number Layer.flag Layer.text Layer.choice Layer.axis Layer.get Layer.weight
        Layer.inner Layer.mask_of Layer.masked Layer.uniform Layer.normal
        Callback.stop Callback.progress Callback.every_batch Callback.on_epoch_begin Callback.on_epoch_end""",
    "layerserve.model": "Model",
    "layerserve.data": "Dataset ReadOptions",
    "layerserve.graph": "Value sigmoid",
}
MODEL_MEMBERS = """predict evaluate fit train_on_batch compile copy warm summary summary_text describe add pop cut
    freeze unfreeze get_weights set_weights set_labels get_config from_config save export inputs outputs labels
    metadata weight_names compile_settings missing_weights extra_weights"""
KEYWORDS = {
    "load": "path threads strict initialize seed",
    "layer": "keeps_mask ignores",
    "Model.from_config": "seed",
    "Model.predict": "x batch_size outputs state return_state callbacks verbose",
    "Model.compile": "optimizer loss metrics weighted_metrics loss_weights",
    "Model.evaluate": """x y sample_weight batch_size steps loss metrics weighted_metrics loss_weights confusion_matrix
        callbacks verbose""",
    "Model.fit": """x y sample_weight batch_size epochs shuffle seed validation_data validation_split class_weight
        steps_per_epoch early_stopping callbacks verbose optimizer loss metrics weighted_metrics loss_weights""",
    "Model.train_on_batch": "x y sample_weight class_weight",
    "Model.add": "layer seed",
    "Model.cut": "name",
    "Model.freeze": "names",
    "Model.unfreeze": "names",
    "Model.set_weights": "arrays",
    "Model.set_labels": "labels",
    "Model.save": "path",
    "Model.summary": "line_length positions",
}


@pytest.mark.parametrize("module_name", PUBLIC_NAMES)
def test_module_documented_names_exist(module_name):
    module = importlib.import_module(module_name)
    for name in PUBLIC_NAMES[module_name].split():
        assert operator.attrgetter(name)(module) is not None


def test_model_documented_members_exist():
    model = layerserve.load(get_fixture_case("keras3-mlp").path)
    assert [name for name in MODEL_MEMBERS.split() if not hasattr(model, name)] == []
    assert [field.name for field in dataclasses.fields(model.inputs[0])] == ["name", "shape", "dtype"]


@pytest.mark.parametrize("name", KEYWORDS)
def test_function_documented_keywords_exist(name):
    parameters = inspect.signature(operator.attrgetter(name)(layerserve)).parameters
    assert set(KEYWORDS[name].split()) - parameters.keys() == set()


def test_callback_documented_hooks_and_progress_fields_exist():
    for phase in ("train", "test", "predict"):
        for event in ("begin", "end", "batch_begin", "batch_end"):
            assert callable(getattr(layerserve.Callback, f"on_{phase}_{event}"))
    fields = [field.name for field in dataclasses.fields(layerserve.Callback.progress)]
    assert fields == ["epoch", "epochs", "batch", "batches", "samples", "total_samples"]
