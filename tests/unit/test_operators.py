"""What an operator declares to graphs agrees with its own parameters."""

import re
from pathlib import Path

import pytest

from hw_plugin.native.described import OPERATORS

SOURCE = "".join(file.read_text() for file in Path(__file__).parents[2].glob("kernels/ops/*.cpp"))


@pytest.mark.parametrize("name", [name for name, each in OPERATORS.items() if each.traits])
def test_the_declared_arguments_are_the_first_parameters(name):
    operator = OPERATORS[name]
    parameters = re.search(rf"^void {name}\((.*?)\) {{", SOURCE, re.S | re.M)[1].split(",")
    assert [each.split()[-1] for each in parameters][: len(operator.position)] == [
        *operator.position
    ]
    assert all("Tensor" in parameters[n] for n in (*operator.rows, *operator.columns))
    assert {*operator.written, *operator.shared} <= {*operator.rows}
    assert {*operator.traits} <= {"product", "encoder", "decoder", "tail"}
