import pytest

from hdc_venice.data.transforms.flips import mirror_expression


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("the dog on the left", "the dog on the right"),
        ("Rightmost cup, left of the farleft one", "leftmost cup, right of the farright one"),
        ("bright upright light next to the man", "bright upright light next to the man"),
        ("left cat", "right cat"),
        ("guy on right in white", "guy on left in white"),
        ("top-right donut", "top-left donut"),
        ("second from left", "second from right"),
        ("cup right of the plate", "cup left of the plate"),
        ("the man on the right behind the dog", "the man on the left behind the dog"),
        *[
            (ambiguous_expression, None)
            for ambiguous_expression in (
                "cup at 3 o'clock",
                "the ship in the east",
                "guy on rigth",
                "lft zebra",
                "man on r",
                "leftside bowl",
                "the cup right next to the plate",
                "the guy right in the middle",
                "the guy with a hat on right in the middle",
                "right at the edge of the table",
                "cow looking right at us",
                "the only slice left",
                "the only slice left on the right",
                "what is left of the pizza",
                "the bun with only the bottom left",
                "the door that was left open",
                "the man who left his bag",
                "left-over rice",
                "the right triangle",
                "the cup that is right side up",
                "the right tool for the job",
                "first bus",
                "der Hund links",
                "左の犬",
            )
        ],
    ],
)
def test_mirror_expression_swaps_directions_or_returns_none(expression, expected):
    assert mirror_expression(expression) == expected
