import pytest

from tests.finetune import tiny


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("llama"))
