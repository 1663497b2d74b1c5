"""`layerserve example`."""

from pathlib import Path


def test_example_modified_file_is_not_overwritten(cli):
    Path("samples.csv").write_text("modified")
    assert "samples.csv exists" in cli("example", status=1).err
    assert Path("samples.csv").read_text() == "modified"
