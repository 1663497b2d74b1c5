"""The registry covers every layer class of each framework, and docs/layers.md lists the registry."""

import pytest

from layerserve.layers.registry import LAYER_DEFINITIONS, UNSUPPORTED_LAYERS
from tests.conformance.layer_tables import PAGE_PATH, generate_page, read_census


@pytest.mark.parametrize("framework", read_census())
def test_registry_framework_class_is_defined_or_has_rejection_reason(framework):
    classes = read_census()[framework]
    assert len(classes) > 50
    assert classes - LAYER_DEFINITIONS.keys() - UNSUPPORTED_LAYERS.keys() == set()


def test_registry_defined_and_unsupported_classes_are_disjoint():
    assert LAYER_DEFINITIONS.keys() & UNSUPPORTED_LAYERS.keys() == set()


def test_layers_page_committed_tables_match_registry():
    assert PAGE_PATH.read_text() == generate_page(), "run python -m tests.conformance.layer_tables"
