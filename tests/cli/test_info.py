"""`layerserve summary`, `config` and `profile`."""


def test_summary_and_config_describe_model(cli):
    assert "Total params: 4,810" in cli("summary", "digits").out
    assert cli("summary", "digits", "--json").json["inputs"][0]["shape"] == [None, 8, 8]
    assert '"hidden"' in cli("config", "digits").out


def test_profile_reports_multiply_adds_per_step(cli):
    steps = cli("profile", "digits", "samples.csv", "--batch-size", "3", "--json").json["steps"]
    assert sum(step["multiply_adds"] for step in steps) == 3 * (64 * 64 + 64 * 10)
    assert "hidden" in cli("profile", "digits").out
