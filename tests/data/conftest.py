import pytest

from tests.finetune import tiny


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.make_tokenizer()
