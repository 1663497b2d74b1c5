import pytest

from tests.fixtures import get_fixture_case


@pytest.fixture(scope="session")
def served_case(server):
    """A function that uploads a model fixture to the shared server once, and returns its model name and its Case."""
    uploaded_names = set()

    def upload_fixture(fixture_name):
        case = get_fixture_case(fixture_name)
        model_name = f"api-{fixture_name}"
        if fixture_name not in uploaded_names:
            files = {file_name: path.read_bytes() for file_name, path in case.files.items()}
            response = server.upload_model(model_name, files)
            assert response.is_success, response.text + server.read_log()
            uploaded_names.add(fixture_name)
        return model_name, case

    return upload_fixture
