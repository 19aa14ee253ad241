"""Parsing expressions into clauses, one for each noun phrase."""

import pytest

from hdc_venice.hdc.open_vocabulary.parsing import parse_expression


def parse_single_clause(expression):
    (clause,) = parse_expression(expression)
    return clause


@pytest.mark.parametrize(
    ("expression", "expected_names"),
    [
        ("cat, laptop", ["cat", "laptop"]),
        ("cat . laptop .", ["cat", "laptop"]),
        ("The Cat and the laptop", ["cat", "laptop"]),
        ("cat, cat", ["cat"]),
        ("sky, building, and ceiling", ["sky", "building", "ceiling"]),
        ("black and white cow", ["black and white cow"]),
        ("the man with a hat and a scarf", ["man"]),
        ("the washing machine", ["washing machine"]),
        ("the stone building", ["stone building"]),
        ("the chest of drawers", ["chest of drawers"]),
        ("all of the windows", ["windows"]),
        ("a pile of rocks", ["rocks"]),
        ("the lamp next to a pile of rocks", ["lamp"]),
        ("the top", ["top"]),
        ("sofa, ceiling fan, used towels", ["sofa", "ceiling fan", "used towels"]),
        ("the woman, holding a cup", ["woman"]),
        ("a man dressed in black", ["man"]),
        ("a zebra bends down to eat", ["zebra"]),
        ("the umbrella being carried by a man", ["umbrella"]),
        ("this is a woman in a blue shirt", ["woman"]),
        ("a hanging plant that is next to a pig", ["hanging plant"]),
        ("the music stands", ["music stands"]),
        ("the glass topped table", ["glass topped table"]),
        ("the outside wall", ["outside wall"]),
        ("der Himmel", ["der himmel"]),
        ("天空\uff0c草地", ["天空", "草地"]),
    ],
)
def test_parser_extracts_names(expression, expected_names):
    assert [clause.name for clause in parse_expression(expression)] == expected_names


@pytest.mark.parametrize("expression", ["people", "persons", "all the people"])
def test_parser_normalizes_plural_wordings(expression):
    assert parse_expression(expression) == parse_expression("every person")


@pytest.mark.parametrize(
    ("expression", "expected_text"),
    [
        ("the black cats", "every black cat"),
        ("people on the bench", "every person on the bench"),
        ("the left cats", "the left cats"),
        ("two cats", "two cats"),
        ("guy stripes", "guy stripes"),
    ],
)
def test_parser_quantifies_plurals_that_select_all_instances(expression, expected_text):
    assert parse_single_clause(expression).text == expected_text


@pytest.mark.parametrize(
    ("expression", "is_part", "is_elliptical", "category"),
    [
        ("the blue shirt", True, False, None),
        ("blue shirt", False, True, None),
        ("the man in the blue shirt", False, False, "person"),
        ("her face", True, False, None),
        ("the wheels", True, False, None),
        ("the dog's collar", True, False, None),
        ("the man's dog", False, False, "dog"),
        ("the guitar", False, False, None),
    ],
)
def test_parser_classifies_clauses(expression, is_part, is_elliptical, category):
    clause = parse_single_clause(expression)
    assert clause.is_part == is_part
    assert clause.is_elliptical == is_elliptical
    assert clause.category == category


@pytest.mark.parametrize(
    ("expression", "is_indirect"),
    [
        ("something used for cutting", True),
        ("the object that tells the time", True),
        ("the part of the house that opens", True),
        ("thing with stripes", False),
        ("the thing on the left", False),
    ],
)
def test_parser_separates_indirect_from_elliptical_clauses(expression, is_indirect):
    clause = parse_single_clause(expression)
    assert (clause.is_indirect, clause.is_elliptical) == (is_indirect, not is_indirect)


@pytest.mark.parametrize(
    ("expression", "directions", "rank", "count"),
    [
        ("the second window from the left", ("left",), 1, 0),
        ("the third window", ("left",), 2, 0),
        ("the window in the top right corner", ("top", "right"), 0, 0),
        ("the two biggest windows", ("large",), 0, 2),
        ("both windows", (), 0, 2),
    ],
)
def test_parser_extracts_selection(expression, directions, rank, count):
    clause = parse_single_clause(expression)
    assert clause.head == "window"
    assert (clause.directions, clause.rank, clause.count) == (directions, rank, count)


def test_parser_attaches_position_to_owner():
    clause = parse_single_clause("the hat of the man on the left")
    assert (clause.name, clause.relation, clause.directions) == ("hat", "part", ())
    assert (clause.anchor.name, clause.anchor.directions) == ("man", ("left",))


@pytest.mark.parametrize(
    ("expression", "expected_text"),
    [
        ("the kids not wearing red", "every kid wearing red"),
        ("the man without a hat", "man with a hat"),
        ("every lamp except the left one", "the left lamp"),
    ],
)
def test_parser_extracts_exclusion(expression, expected_text):
    assert parse_single_clause(expression).exclusion.text == expected_text


def test_parser_handles_deep_nesting():
    clause = parse_single_clause(" of ".join(["x"] * 32))
    assert len(list(clause.iterate_clauses())) == 32
