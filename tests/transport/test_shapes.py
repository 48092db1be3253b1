"""A result from another host gets back the type that its function's annotation names."""

import json
from random import Random
from typing import Optional

import pytest

from pbsreset.toolkit.onhost.marks import Mark
from pbsreset.transport.shapes import conform


def test_marks_come_back_from_json_as_they_went():
    random = Random(1)
    for _ in range(50):
        pairs = [(random.randrange(99), random.randrange(99)) for _ in range(random.randrange(3))]
        sent = {"host": [Mark("1.a", "", ["A=b"], pairs, pairs), None]}
        received = conform(json.loads(json.dumps(sent)), dict[str, list[Optional[Mark]]])
        assert received["host"][0][:5] == sent["host"][0][:5] and received["host"][1] is None
        assert received["host"][0].sessions == pairs


@pytest.mark.parametrize("value", [None, "text", [7], [["1.a"]], [["1.a", 7]], {"a": 1}])
def test_a_result_of_another_shape_is_an_error(value):
    with pytest.raises(TypeError):
        conform(value, list[Mark])
