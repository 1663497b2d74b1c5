import numpy as np

from tests.fixtures.graph_models import assert_outputs_match, get_model_path, load_calls


def test_predict_signature_name_runs_that_signature(cli):
    inputs, expected = load_calls("control_flow")["scan"][0]
    np.save("x.npy", inputs["x0"])
    cli("predict", get_model_path("control_flow"), "x.npy", "--signature-name", "scan", "-o", "y.npy")
    assert_outputs_match({"output_0": np.load("y.npy")}, expected)


def test_graph_commands_that_need_layers_fail_with_reason(cli):
    assert "needs the model's Keras file" in cli("config", get_model_path("transformer"), status=1).err
