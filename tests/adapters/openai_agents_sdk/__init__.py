import pytest

pytest.register_assert_rewrite("tests.adapters.openai_agents_sdk.scripts")
pytest.register_assert_rewrite("tests.adapters.calls_alike")
