"""The quality gate on watched models, whose files change both while a server runs and while it is stopped.

The gate's data is y = x, so a linear model's loss is (scale - 1) ** 2.
"""

import json
import shutil

import pytest

from tests.server import ServerProcess, build_linear_model, wait_until
from tests.serving.calls import (
    GATE_DATA,
    assert_error_response,
    get_model_details,
    get_versions,
    parse_response,
    predict_scale,
    write_files,
)
from tests.soak import gated_path

SERVER_OPTIONS = ("--poll-interval", 0.05)
SCENARIOS = {}


def register_scenario(function):
    """Register a generator that runs with a server until its first `yield`, with none until its second, and then with
    a restarted server.

    Startup takes seconds, so all scenarios share the two servers, and each has its own model.
    """
    SCENARIOS[function.__name__] = function
    return function


class WatchedModel:
    def __init__(self, models_directory, name):
        self.name = name
        self.directory = models_directory / name
        self.url = f"/v1/models/{name}"
        self.server = None

    def write_version(self, number, scale):
        write_files(self.directory / str(number), build_linear_model(scale))

    def set_gate(self, rule="loss <= serving"):
        parse_response(self.server.client.put(f"{self.url}/gate", json=GATE_DATA | {"rules": [rule]}))

    def promote_version(self, number, **query):
        return self.server.client.post(f"{self.url}/versions/{number}:promote", params=query)

    def set_label(self, number):
        return self.server.client.put(f"{self.url}/labels/l", json={"version": number})

    def predict_scale(self, suffix=""):
        return predict_scale(self.server, self.name + suffix)

    def wait_for_scale(self, scale):
        wait_until(lambda: self.predict_scale() == scale, description=f"{self.name} to have scale {scale}")

    def wait_for_error(self, number, fragment="quality gate"):
        wait_until(
            lambda: fragment in get_versions(self.server, self.name).get(number, {}).get("error", ""),
            description=self.name,
        )

    def count_backups(self):
        return len(list(self.server.store.glob(f"paths/{self.name}/*/weights.bin")))


@register_scenario
def check_rejected_rewrite_stays_rejected(model):
    model.set_gate()
    model.write_version(1, 4)
    model.wait_for_error(1)
    assert model.predict_scale() == 3
    yield
    yield
    model.wait_for_error(1, "loss is 9 and must be at most 4")
    assert model.predict_scale() == 3
    model.write_version(1, 2)
    model.wait_for_scale(2)
    wait_until(lambda: model.count_backups() == 1)


@register_scenario
def check_failing_offline_rewrite_is_rejected(model):
    model.set_gate()
    yield
    original_stat = (model.directory / "1/weights.bin").stat()
    model.write_version(1, 4)
    assert (model.directory / "1/weights.bin").stat().st_size == original_stat.st_size
    yield
    assert model.predict_scale() == 3
    model.write_version(2, 2)
    model.wait_for_scale(2)
    parse_response(model.promote_version(1))
    assert model.predict_scale() == 3  # served from the backup


@register_scenario
def check_passing_offline_rewrite_serves(model):
    model.set_gate()
    yield
    model.write_version(1, 2)
    yield
    assert (model.predict_scale(), model.count_backups()) == (2, 1)


@register_scenario
def check_invalid_rewrite_changes_nothing(model):
    model.set_gate()
    yield
    write_files(model.directory / "1", {"weights.bin": b"truncated"})
    yield
    assert model.predict_scale() == 3
    model.wait_for_error(1, "weights.bin")


@register_scenario
def check_rejected_version_below_approved_version_stays_rejected(model):
    model.set_gate()
    model.write_version(2, 4)
    model.wait_for_error(2)
    assert (model.predict_scale(), model.predict_scale("/versions/2")) == (3, 4)
    model.write_version(3, 2)
    model.wait_for_scale(2)
    model.write_version(4, 5)
    model.wait_for_error(4)
    yield
    yield
    assert model.predict_scale() == 2
    assert_error_response(model.promote_version(2), 409, "quality gate")
    assert_error_response(model.set_label(4), 409, "quality gate")
    shutil.rmtree(model.directory / "3")
    model.wait_for_scale(3)


@register_scenario
def check_rejected_version_does_not_replace_removed_version(model):
    model.set_gate()
    yield
    shutil.rmtree(model.directory / "1")
    model.write_version(2, 4)
    yield
    assert model.predict_scale() == 3
    model.write_version(3, 2)
    model.wait_for_scale(2)
    wait_until(lambda: list(get_versions(model.server, model.name)) == [3, 2])


@register_scenario
def check_recopied_files_match_approval_by_content(model):
    model.set_gate("loss <= 0.5")
    model.write_version(2, 4)
    model.wait_for_error(2)
    parse_response(model.promote_version(2, force=True))
    assert not get_versions(model.server, model.name)[2]["error"]
    parse_response(model.promote_version(1))
    parse_response(model.promote_version(2))
    yield
    model.write_version(1, 3)
    model.write_version(2, 4)
    yield
    assert model.predict_scale() == 4
    parse_response(model.promote_version(1))
    assert (model.predict_scale(), model.count_backups()) == (3, 1)


@register_scenario
def check_label_never_routes_to_rejected_files(model):
    model.write_version(2, 2)
    model.wait_for_scale(2)
    parse_response(model.set_label(1))
    model.set_gate()
    model.write_version(1, 5)
    model.wait_for_error(1)
    assert model.predict_scale("/labels/l") == 3
    yield
    yield
    assert (model.predict_scale(), model.predict_scale("/labels/l")) == (2, 3)
    shutil.rmtree(model.directory / "1")
    wait_until(lambda: model.predict_scale("/labels/l") == 404)
    model.write_version(1, 5)
    model.wait_for_error(1)
    assert model.predict_scale("/labels/l") == 3


@register_scenario
def check_gate_removal_moves_no_traffic(model):
    model.set_gate()
    model.write_version(2, 4)
    model.wait_for_error(2)
    parse_response(model.server.client.delete(f"{model.url}/gate"))
    assert (model.predict_scale(), model.count_backups()) == (3, 0)
    yield
    yield
    assert model.predict_scale() == 3
    parse_response(model.promote_version(2))
    assert model.predict_scale() == 4


@register_scenario
def check_recreated_directory_must_pass_gate(model):
    model.set_gate()
    yield
    shutil.rmtree(model.directory)
    yield
    model.write_version(1, 4)
    wait_until(lambda: model.predict_scale() != 404)
    model.wait_for_error(1)
    assert model.predict_scale() == 3


@register_scenario
def check_record_without_approvals_opens(model):
    model.set_gate("loss <= 0.5")
    yield
    record_path = model.server.store / "paths" / model.name / "record.json"
    record_path.write_text(
        json.dumps({key: value for key, value in json.loads(record_path.read_text()).items() if key != "admitted"})
    )
    model.write_version(2, 4)
    yield
    assert model.predict_scale() == 3
    assert json.loads(record_path.read_text())["admitted"].keys() == {"1"}


@register_scenario
def check_corrupt_record_affects_only_its_model(model):
    model.set_gate()
    yield
    (model.server.store / "paths" / model.name / "record.json").write_text("{")
    yield
    assert model.predict_scale() == 503
    parse_response(model.server.client.delete(model.url))
    model.wait_for_scale(3)
    assert get_model_details(model.server, model.name)["gate"] is None


@register_scenario
def check_invalid_default_does_not_fall_back_to_rolled_back_version(model):
    model.write_version(2, 2)
    model.wait_for_scale(2)
    parse_response(model.promote_version(1))
    yield
    write_files(model.directory / "1", {"model.json": b"{"})
    yield
    assert model.predict_scale() == 404
    parse_response(model.promote_version(2))
    assert model.predict_scale() == 2


@register_scenario
def check_removed_default_returns_to_previous_default(model):
    model.set_gate("loss <= 100")
    model.write_version(2, 2)
    model.wait_for_scale(2)
    parse_response(model.promote_version(1))
    model.write_version(3, 5)
    model.wait_for_scale(5)
    parse_response(model.set_label(1))
    yield
    yield
    shutil.rmtree(model.directory / "3")
    wait_until(lambda: model.predict_scale() != 5)
    assert model.predict_scale() == 3


@register_scenario
def check_rolled_back_version_does_not_replace_removed_default(model):
    model.write_version(2, 2)
    model.wait_for_scale(2)
    parse_response(model.promote_version(1))
    yield
    yield
    shutil.rmtree(model.directory / "1")
    model.wait_for_error(1, "were removed")
    assert model.predict_scale() == 3


@register_scenario
def check_rolled_back_version_does_not_replace_backup(model):
    model.set_gate()
    model.write_version(2, 2)
    model.wait_for_scale(2)
    parse_response(model.promote_version(1))
    yield
    shutil.rmtree(model.directory / "1")
    yield
    assert model.predict_scale() == 3


@pytest.fixture(scope="module")
def restarted_scenarios(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gated-paths")
    models = {name: WatchedModel(directory / "models", name) for name in SCENARIOS}
    scenarios = {name: SCENARIOS[name](model) for name, model in models.items()}

    def advance_scenarios(server):
        for name, model in models.items():
            model.server = server
            next(scenarios[name])

    for model in models.values():
        model.write_version(1, 3)
    with ServerProcess(directory, directory / "models", *SERVER_OPTIONS) as server:
        advance_scenarios(server)
    advance_scenarios(server)
    with ServerProcess(directory, directory / "models", *SERVER_OPTIONS) as server:
        for model in models.values():
            model.server = server
        yield scenarios


@pytest.mark.parametrize("name", SCENARIOS)
def test_gated_path_scenario_passes_across_restart(restarted_scenarios, name):
    assert list(restarted_scenarios[name]) == []


def test_gated_path_random_changes_serve_only_approved_files(tmp_path):
    assert gated_path.run_soak_test(tmp_path, kill_count=2)["step_count"] == 50


def test_gated_single_file_with_two_workers_serves_approved_files_after_kill(start_server, tmp_path):
    model = WatchedModel(tmp_path, "m")
    write_files(model.directory, build_linear_model(3))
    arguments = (f"m={model.directory / 'model.json'}", "--workers", 2, *SERVER_OPTIONS)
    model.server = start_server(*arguments)
    model.set_gate()
    write_files(model.directory, build_linear_model(2))
    wait_until(lambda: model.server.read_log().count("was loaded from its PATH") == 2)
    write_files(model.directory, build_linear_model(3))
    wait_until(lambda: model.server.read_log().count("continues to serve its previous files") == 2)
    model.server.kill()
    model.server = start_server(*arguments)
    assert (model.predict_scale(), model.count_backups()) == (2, 1)
