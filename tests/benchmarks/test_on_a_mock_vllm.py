"""The benchmarks that start vLLM, for which a mock stands in when they are small."""

import pytest

from testbed.small_runs import assert_prints
from tests.benchmarks.runs import ON_A_MOCK_VLLM, require_programs_of


@pytest.mark.parametrize("name", ON_A_MOCK_VLLM)
def test_it_prints_its_figures(name, tmp_path):
    require_programs_of(name)
    (tmp_path / "qwen3.jinja").touch()  # The mock reads no template.
    assert_prints(name, *ON_A_MOCK_VLLM[name], folder=tmp_path)
