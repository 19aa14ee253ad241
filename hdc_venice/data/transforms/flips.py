"""Rewriting an expression so that it stays true when its image is flipped horizontally."""

import difflib
import functools
import re

_DIRECTION = re.compile(
    r"(?<![a-z])(far|top|bottom|upper|lower)?(left|right)(most|hand)?(?![a-z])", re.I
)
# A word with this `difflib` similarity to "left" or "right" may be a misspelling of it.
_MIN_MISSPELLING_SIMILARITY = 0.75
_OPPOSITES = {"left": "right", "right": "left"}
# Other ways to give a direction: clocks, compasses, shorthand, writing, and other languages.
_OTHER_DIRECTION_CUES = re.compile(
    r"\d|o'? ?clock|clockwise|east|west|left|right"
    r"|\b(l|r|lt|rt|lh|rh|rite|first|last|next(?! to))\b"
    r"|\b(says?|reads?|written|letters?|words?|text)\b"
    r"|\b(link|recht|gauche|droit|izquierd|derech|sinistr|destr|esquerd|direit|lew|praw|kiri|kanan)"
)
# Common words that resemble "right", but are neither directions nor misspellings.
_LOOKALIKE_WORDS = re.compile(
    r"\b(bright|upright|light|eight|night|lights|tights?|weight|height)\b"
)
# Phrases in which "left" or "right" is not a direction, whatever precedes them.
_IDIOMS = re.compile(
    r"\bright (angle[ds]?|triangles?|whales?|of way|way|now|away|sized?|amount|answer|choice|kind"
    r"|type|colou?r|shape|length|height|number|order|time|place|spot|position|direction|fit|tool|key"
    r"|thing|track|moment|temperature)\b|(^|, )left (on|in|at|by|for|to)\b|\bleft luggage\b"
    r"|\bthe right \w+ (for|to (?!the\b))|\ball right\b|\bleft over"
    r"|\b(left|right) (side (up|down|out|by)|turn|wing(er)?|field(er)?|click)\b"
)
# Contexts in which "left" or "right" is a noun or an adjective: "on the left", "right corner".
_DETERMINER_BEFORE = re.compile(r"\b(the|its|his|my|your|our|their|far|extreme) $")
_REGION_AFTER = re.compile(r" (side|corner|edge|hand)\b")
# Contexts in which it is a direction, unless the rest of the expression suggests another meaning.
_PREPOSITION_BEFORE = re.compile(r"\b(on|to|at|from|towards?) $")
_POSITION_BEFORE = re.compile(
    r"(^|, |\b(top|bottom|upper|lower|front|back|middle|center|centre|very|farthest|furthest"
    r"|facing|looking|pointing) )$"
)
_OTHER_MEANING_AFTER = {
    # The participle: "left behind", "left open".
    "left": re.compile(
        r" (behind|out|open|alone|ajar|empty|bare|blank|standing|lying|running|un\w+ed|uneaten)\b"
    ),
    # The intensifier: "right behind", "right in the middle".
    "right": re.compile(
        r" (next|behind|above|below|under(neath)?|beneath|by|besides?|near|close|t?here|where|at"
        r"|on|onto|into|to|towards?|atop|over|up|down|off|out|across|against|before|after|between"
        r"|past|along(side)?|inside|outside|around|through|opposite|adjacent|smack|dead|infront"
        r"|in (the|front|frt|middle|cent(er|re)|back|between|line|view|fore\w+))\b"
    ),
}
# Contexts in which "left" means "remaining": "only the top left".
_REMAINDER_BEFORE = re.compile(r"\b(only|just|no|nothing|has|have|with)( \w+){1,2} $")


def mirror_expression(expression: str) -> str | None:
    """Swap "left" and "right".

    Returns None if either word may have another meaning, or if the expression may give a direction
    in another way.
    """
    text = " ".join(expression.lower().replace("-", " ").split())
    other_text = _LOOKALIKE_WORDS.sub("", _DIRECTION.sub("", expression.lower()))
    if not expression.isascii() or _OTHER_DIRECTION_CUES.search(other_text) or _IDIOMS.search(text):
        return None
    if not all(map(_is_direction, _DIRECTION.finditer(text))):
        return None
    if any(map(_is_misspelled_direction, re.findall("[a-z]+", other_text))):
        return None
    return _DIRECTION.sub(_swap_direction, expression)


def _swap_direction(match: re.Match[str]) -> str:
    prefix, direction, suffix = match.groups(default="")
    return f"{prefix}{_OPPOSITES[direction.lower()]}{suffix}"


def _is_direction(match: re.Match[str]) -> bool:
    """Return whether the context of a match of `_DIRECTION` shows that it is a direction."""
    word = match[0]
    before = match.string[: match.start()]
    after = match.string[match.end() :]
    if word not in _OPPOSITES or _DETERMINER_BEFORE.search(before) or _REGION_AFTER.match(after):
        return True
    if _OTHER_MEANING_AFTER[word].match(after):
        return False
    if _PREPOSITION_BEFORE.search(before):
        return True
    if word == "left":  # "Left of" and "top left" can mean "remaining".
        return bool(_POSITION_BEFORE.search(before)) and not _REMAINDER_BEFORE.search(before)
    return bool(_POSITION_BEFORE.search(before)) or after.startswith(" of ")


@functools.lru_cache(maxsize=2**16)
def _is_misspelled_direction(word: str) -> bool:
    return bool(difflib.get_close_matches(word, _OPPOSITES, cutoff=_MIN_MISSPELLING_SIMILARITY))
