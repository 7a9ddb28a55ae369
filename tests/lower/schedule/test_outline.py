from eggfuse.lower.schedule.outline import lines


def test_a_colon_encloses_the_rest_of_its_block():
    assert lines("a:", "", ["b:", "c"], "d") == ["a:", "  b:", "    c", "  d"]


def test_an_outline_keeps_its_shape_inside_another():
    inner = lines("a:", ["b:", "c"], "d")
    assert lines("outer:", *inner, "e") == ["outer:", *(f"  {line}" for line in inner), "  e"]
