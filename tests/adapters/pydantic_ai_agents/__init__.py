import pytest

pytest.register_assert_rewrite(f"{__name__}.scripts")
pytest.register_assert_rewrite("tests.adapters.calls_alike")
