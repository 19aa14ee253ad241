"""A rule-based parser from English expressions to `Clause`s.

Text that matches no rule, as in other languages, becomes one clause whose name is the whole text.

A clause is one noun phrase. Its anchor is the object of its preposition, or its owner.
"""

import re
from dataclasses import replace

from hdc_venice.hdc.open_vocabulary import lexicon
from hdc_venice.hdc.open_vocabulary.clause import Clause

_SIDES = "left|right|top|bottom|middle|center|centre|front|back|upper|lower|foreground|background"
_POSITION = re.compile(
    rf"\b(?:on|at|in|to|from) (?:the )?(?:far |very )?(?P<sides>(?:(?:{_SIDES})\b ?)+)"
    r"(?:side|corner)?(?: ?of the (?:image|photo|picture))?(?! ?of\b)"
    r"(?=$|(?: |(?<= ))(?:on|at|in|with|wearing)\b)"
)
_PREPOSITIONS = "|".join(sorted(lexicon.RELATION_BY_PREPOSITION, key=len, reverse=True))
_RELATION = re.compile(rf" (?P<preposition>{_PREPOSITIONS}) ")
_PAST_PARTICIPLE = rf"\w{{3,}}ed(?=$| (?:{_PREPOSITIONS}|with|for|to|at|all|up|down)\b)"
_ATTRIBUTE = re.compile(
    r" (?:with|wearing|that|who|which|whose|where|for|between|has|is|are|at|to|from|being"
    r"|(?P<participle>\w{3,}ing|lying|against|around|outside)"
    rf"|(?P<verb>{_PAST_PARTICIPLE}|{'|'.join(sorted(lexicon.VERBS))}))\b"
)
_INTRODUCTION = re.compile(r"^(?:this|that|there|it|these) (?:is|are) (?=\S)")
_EXCLUSION = re.compile(
    r" (?:(?:that|who|which) )?(?:(?:is|are) )?"
    r"(?P<marker>except for|except|but not|other than|not|isn't|aren't|without) "
)
_QUANTIFIER = re.compile(
    r"\b(?:(?P<determiner>all|both|each)|one|pair|group|pile|bunch|stack|herd|pieces?|closeup|view)"
    r" of "
)
_POSSESSIVE = re.compile(r"(?P<owner>.+?)(?:'s|(?<=s)') (?P<part>.+)")
_LIST_SEPARATOR = re.compile(r" ?(?:[,;\uff0c\u3001\uff1b]|\. )+ ?(?:and )?")
_END_PUNCTUATION = " .!?\u3002"


def parse_expression(expression: str) -> list[Clause]:
    """Return one clause for each distinct list item. The expression refers to their union."""
    words = expression.lower().replace("\u2019", "'").split()
    text = _INTRODUCTION.sub("", " ".join(words).strip(_END_PUNCTUATION))
    items = [item for item in _LIST_SEPARATOR.split(text) if item]
    has_relation = any(parse_clause(item).relation not in ("", "part") for item in items)
    if not items or has_relation or not all(map(_is_noun_phrase, items)):
        items = [" ".join(items) or text]
    clauses = [parse_clause(conjunct) for item in items for conjunct in _split_conjunction(item)]
    return list(dict.fromkeys(clauses))


def parse_clause(text: str) -> Clause:
    """Parse one lower-case noun phrase."""
    if exclusion := _EXCLUSION.search(text):
        return _parse_exclusion(text, exclusion)
    quantifier = _QUANTIFIER.search(text)
    if quantifier and not _RELATION.search(text[: quantifier.start()]):
        determiner = f"{quantifier['determiner']} " if quantifier["determiner"] else ""
        simplified_text = text[: quantifier.start()] + determiner + text[quantifier.end() :]
        return replace(parse_clause(simplified_text), text=text)
    clause = _parse_relation(text)
    is_exhaustive = clause.is_plural and not (clause.directions or clause.count)
    if not (is_exhaustive and clause.head in lexicon.CATEGORY_BY_NOUN and clause.name in text):
        return clause
    # The object network selects all instances for "every black cat", but not for "the black cats".
    name = clause.singular_name
    text = f"every {name}{text.partition(clause.name)[-1]}"
    return replace(clause, text=text, name=name, has_determiner=True)


def _is_noun_phrase(text: str) -> bool:
    clause = parse_clause(text)
    attribute = _ATTRIBUTE.match(f" {text}") if " " in text else None
    if attribute and attribute.lastgroup and attribute[0].strip() not in lexicon.ACTION_PARTICIPLES:
        attribute = None  # "ceiling fan" and "used books" are names.
    if clause.category is not None and clause.name not in lexicon.ADJECTIVES:
        return not (attribute and clause.has_determiner)  # "sitting man", but not "holding a cup"
    return not (_RELATION.match(f" {text}") or attribute or clause.is_elliptical)


def _split_conjunction(text: str) -> list[str]:
    """Split `text` at each "and" that joins two targets."""
    for match in re.finditer(" and ", text):
        left = text[: match.start()]
        right = text[match.end() :]
        if "between" in left or not (_is_noun_phrase(left) and _is_noun_phrase(right)):
            continue
        left_relation = parse_clause(left).relation
        right_clause = parse_clause(right)
        is_specific = right_clause.has_determiner or right_clause.directions
        if left_relation and not (right_clause.category and is_specific):
            continue  # "the man with a hat and a scarf"
        if left_relation == "attribute" and right.startswith(("a ", "an ")):
            continue  # "the man with a dog and a frisbee"
        return [left, *_split_conjunction(right)]
    return [text]


def _parse_exclusion(text: str, match: re.Match[str]) -> Clause:
    clause = parse_clause(text[: match.start()])
    excluded_text = text[match.end() :]
    subject = f"every {clause.head}" if clause.is_plural and clause.category else clause.head
    if match["marker"] == "without":
        excluded_text = f"{subject} with {excluded_text}"
    elif match["marker"] in ("not", "isn't", "aren't") and not excluded_text.startswith("the "):
        excluded_text = f"{subject} {excluded_text}"
    excluded_text = re.sub(r"\bones?\b", lambda _: clause.head, excluded_text)
    return replace(clause, text=text, exclusion=parse_clause(excluded_text))


def _parse_relation(text: str) -> Clause:
    """Parse a noun phrase with its position words, and its prepositional phrase or owner."""
    sides = [side for match in _POSITION.finditer(text) for side in match["sides"].split()]
    phrase = " ".join(_POSITION.sub(" ", text).split())
    spatial = _RELATION.search(phrase)
    if spatial and spatial["preposition"] == "of":
        spatial = None if any(x in phrase for x in lexicon.COMPOUNDS_WITH_OF) else spatial
    attribute = next(filter(_ends_noun_phrase, _ATTRIBUTE.finditer(phrase)), None)
    relation = ""
    anchor = None
    if spatial and not (attribute and attribute.start() < spatial.start()):
        relation = lexicon.RELATION_BY_PREPOSITION[spatial["preposition"]]
        anchor_text = phrase[spatial.end() :]
        if relation == "part":  # In "the hat of the man on the left", the man is on the left.
            anchor_text = text.partition(" of ")[-1] or anchor_text
            sides = []
        anchor = parse_clause(anchor_text)
        phrase = phrase[: spatial.start()]
    elif attribute:
        relation = "attribute"
        phrase = phrase[: attribute.start()]
    if possessive := _POSSESSIVE.fullmatch(phrase):
        relation = "part"
        anchor = parse_clause(possessive["owner"])
        phrase = f"the {possessive['part']}"
    return replace(_parse_noun_phrase(phrase, sides), text=text, relation=relation, anchor=anchor)


def _ends_noun_phrase(match: re.Match[str]) -> bool:
    """Whether a match of `_ATTRIBUTE` starts an attribute, unlike in "the steering wheel"."""
    preceding = _parse_noun_phrase(match.string[: match.start()], [])
    preceding_words = preceding.name.split()
    if match["verb"]:  # "the man stands", but not "the music stands"
        is_category = preceding.category is not None and preceding.name not in lexicon.ADJECTIVES
        return is_category or preceding.head in lexicon.GENERIC_NOUNS
    if not match["participle"]:
        return True
    if match.end() == len(match.string):  # "the person sitting", but not "the stone building"
        return not lexicon.CATEGORY_BY_NOUN.keys().isdisjoint(preceding_words)
    return not lexicon.ADJECTIVES.issuperset(preceding_words)


def _parse_noun_phrase(phrase: str, sides: list[str]) -> Clause:
    words = phrase.split()
    name_words: list[str] = []
    direction_words = list(sides)
    rank = 0
    count = 0
    for index, word in enumerate(words):
        is_last = index == len(words) - 1
        is_direction_noun = is_last and not name_words and word in lexicon.DIRECTION_NOUNS
        if word in lexicon.RANK_BY_ORDINAL:
            rank = lexicon.RANK_BY_ORDINAL[word]
        elif word in lexicon.COUNT_BY_NUMERAL and not is_last and not name_words:
            count = lexicon.COUNT_BY_NUMERAL[word]
        elif word in lexicon.DIRECTION_BY_WORD and not is_direction_noun:
            direction_words.append(word)
        elif word not in lexicon.DETERMINERS | lexicon.INTENSIFIERS:
            name_words.append(word)
    if not direction_words and not lexicon.RANK_BY_ORDINAL.keys().isdisjoint(words):
        direction_words = ["left"]  # An ordinal counts in reading order by default.
    return Clause(
        text=phrase,
        name=" ".join(name_words),
        has_determiner=count > 0 or not lexicon.DETERMINERS.isdisjoint(words),
        is_plural=count > 1 or "every" in words or "each" in words or _is_plural(name_words),
        directions=tuple(dict.fromkeys(lexicon.DIRECTION_BY_WORD[x] for x in direction_words)),
        rank=rank,
        count=count,
    )


def _is_plural(name_words: list[str]) -> bool:
    if not name_words or "of" in name_words or name_words[-1] in lexicon.PAIRED_NOUNS:
        return False
    return lexicon.singularize_noun(name_words[-1]) != name_words[-1]
