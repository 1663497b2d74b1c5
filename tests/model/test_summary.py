import pytest

from layerserve.errors import InputError
from layerserve.formats import read_model
from layerserve.model import Model
from tests.topologies import build_functional_topology, build_json_files, build_layer_entry, build_sequential_topology

SEQUENTIAL_TOPOLOGY = build_sequential_topology(
    [None, 100],
    build_layer_entry("Dense", name="hidden", units=10),
    build_layer_entry("BatchNormalization", name="norm"),
)
FUNCTIONAL_TOPOLOGY = build_functional_topology(
    {"a": [2], "b": [2]},
    [
        (build_layer_entry("Dense", name="both", units=2), ["a"], ["b"]),
        (build_layer_entry("Add", name="sum"), ["both", "a"]),
    ],
    ["sum"],
)


def build_model(topology):
    return Model(read_model(build_json_files(topology)), initialize=True)


def get_summary_lines(topology, *layout):
    return [line.rstrip() for line in build_model(topology).summary_text(*layout).splitlines()]


def test_summary_text_sequential_model_has_three_columns():
    assert get_summary_lines(SEQUENTIAL_TOPOLOGY) == [
        'Model: "chain"',
        "_" * 65,
        "Layer (type)                 Output Shape              Param #",
        "=" * 65,
        "hidden (Dense)               (None, None, 10)          1010",
        "_" * 65,
        "norm (BatchNormalization)    (None, None, 10)          40",
        "=" * 65,
        "Total params: 1,050",
        "Trainable params: 1,030",
        "Non-trainable params: 20",
        "_" * 65,
    ]


def test_summary_text_functional_model_has_line_per_connection():
    assert get_summary_lines(FUNCTIONAL_TOPOLOGY)[1:3] == [
        "_" * 98,
        "Layer (type)                    Output Shape         Param #     Connected to",
    ]
    assert get_summary_lines(FUNCTIONAL_TOPOLOGY)[8:13] == [
        "both (Dense)                    (None, 2)            6           a[0][0]",
        "                                                                 b[0][0]",
        "_" * 98,
        "sum (Add)                       (None, 2)            0           both[0][0]",
        "                                                                 a[0][0]",
    ]


def test_summary_text_narrow_columns_wrap_and_escape_names():
    topology = build_sequential_topology([1], build_layer_entry("ReLU", name="red\x1b[31m\n"))
    assert get_summary_lines(topology, 40, [12, 28, 40])[5:7] == ["red\\x1b[31m (None, 1)       0", "\\n (ReLU)"]


@pytest.mark.parametrize(
    "layout", [(5, None), (10**9, None), (None, [0.5, 1]), (None, [0.9, 0.5, 1]), (None, [1, 2, 1e99])]
)
def test_summary_text_invalid_layout_raises_input_error(layout):
    with pytest.raises(InputError):
        get_summary_lines(SEQUENTIAL_TOPOLOGY, *layout)


def test_describe_returns_inputs_parameters_and_layers():
    summary = build_model(FUNCTIONAL_TOPOLOGY).describe()
    assert summary["inputs"] == [{"name": name, "shape": [None, 2], "dtype": "float32"} for name in "ab"]
    assert summary["params"] == {"total": 6, "trainable": 6, "non_trainable": 0}
    assert summary["layers"][2] == {
        "name": "both",
        "class_name": "Dense",
        "output_shapes": [[None, 2], [None, 2]],
        "params": 6,
        "trainable": True,
        "inputs": ["a", "b"],
    }
