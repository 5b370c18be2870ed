"""The manual shows a part of what each command prints."""

import pytest

from benchmarks.common.tables import markdown, without

TABLE = markdown(["Arm", "x", "y"], [["a", "1", ""], ["b", "", "2"]])


def test_a_section_a_row_and_a_column_are_left_out_by_their_labels():
    text = f"### One\n\nA caption.\n\n{TABLE}\n\n### Two\n\n{TABLE}"
    expected = f"### One\n\nA caption.\n\n{markdown(['Arm', 'y'], [['a', '']])}"
    assert without(text, "Two", "b", "x") == expected


def test_a_label_that_matches_nothing_is_named():
    with pytest.raises(ValueError, match="'z'"):
        without(TABLE, "x", "z")
