"""`Clause`: a parsed noun phrase, which separates a name from the selection of its instances."""

from collections.abc import Iterator
from dataclasses import dataclass

from hdc_venice.hdc.open_vocabulary import lexicon


@dataclass(frozen=True)
class Clause:
    """One noun phrase of an expression, such as either half of "the cat and the left dog".

    SigLIP 2 encodes `name`. The object network, which selects among object proposals, reads `text`.
    """

    text: str
    name: str  # The noun with its adjectives, such as "red curtain".
    has_determiner: bool = False
    is_plural: bool = False
    directions: tuple[str, ...] = ()  # Values of `lexicon.DIRECTION_BY_WORD`.
    rank: int = 0  # The index of the first selected instance along `directions`.
    count: int = 0  # 0 if no number is stated.
    relation: str = ""  # A value of `lexicon.RELATION_BY_PREPOSITION`, "attribute" or "".
    # The object of `relation`: "the sofa" in "the lamp next to the sofa".
    anchor: "Clause | None" = None
    exclusion: "Clause | None" = None  # The instances to remove.

    @property
    def head(self) -> str:
        """The last noun in the singular, or a COCO category of two words."""
        words = self.name.split() or [""]
        noun = lexicon.singularize_noun(words[-1])
        compound = " ".join([*words[-2:-1], noun])
        return compound if compound in lexicon.CATEGORY_BY_NOUN else noun

    @property
    def modifiers(self) -> list[str]:
        """The words of `name` before `head`."""
        return self.name.split()[: -len(self.head.split())]

    @property
    def singular_name(self) -> str:
        """`name` with `head` in the singular: "black cat" for "black cats"."""
        return " ".join([*self.modifiers, self.head])

    @property
    def noun(self) -> str:
        """`name` without its adjectives."""
        return " ".join(word for word in self.name.split() if word not in lexicon.ADJECTIVES)

    @property
    def category(self) -> str | None:
        """The COCO category that the clause names, if any."""
        if self.is_garment and self.name.split()[0] in lexicon.PERSON_NOUNS:
            return lexicon.PERSON_CATEGORY  # "guy sunglasses"
        return lexicon.CATEGORY_BY_NOUN.get(self.head)

    @property
    def is_garment(self) -> bool:
        return self.head in lexicon.GARMENT_NOUNS

    @property
    def is_part(self) -> bool:
        """Whether it cannot refer to a whole object: "the dog's nose", "her hat", "shirt"."""
        if self.category is not None or self.is_elliptical:
            return False
        if self.head in lexicon.PART_NOUNS and (self.has_determiner or self.text == self.name):
            return True
        return self.is_garment or (self.relation == "part" and self.has_determiner)

    @property
    def is_known_part(self) -> bool:
        """Whether it is a part whose noun is in `lexicon.PART_NOUNS`, such as "the wheels"."""
        return self.is_part and self.head in lexicon.PART_NOUNS

    @property
    def is_elliptical(self) -> bool:
        """Whether the target's own noun is omitted, as in RefCOCO's "blue shirt" and "left one".

        "the blue shirt" and "shirt" are garments.
        """
        if self.is_indirect:
            return False
        words = set(self.name.split()) - lexicon.ADJECTIVES - lexicon.PRONOUNS
        if all(word.isdigit() for word in words):
            return self.category is None
        has_several_words = len(self.text.split()) > 1
        is_bare_garment = self.is_garment and not self.has_determiner
        return is_bare_garment and has_several_words and self.relation != "part"

    @property
    def is_description(self) -> bool:
        """Whether `name` is uninformative without the rest of `text`: "something to sit on"."""
        return not self.name or (self.head in lexicon.GENERIC_NOUNS and bool(self.relation))

    @property
    def is_indirect(self) -> bool:
        """Whether it defines its target without a name: "the object that tells the time".

        "thing with stripes" and "the thing on the left" are elliptical instead.
        """
        is_generic = self.head in lexicon.GENERIC_NOUNS and self.relation in ("attribute", "part")
        return is_generic and (self.has_determiner or self.head not in lexicon.PRONOUNS)

    @property
    def describes_object(self) -> bool:
        """Whether it gives an attribute or a relation of one object of a COCO category."""
        is_object = self.category is not None or self.is_elliptical
        is_single = not self.is_plural and self.exclusion is None
        return is_object and is_single and bool(self.modifiers or self.relation)

    @property
    def has_adjectives(self) -> bool:
        """Whether `name` can be compared with `noun`, as "blue jacket" with "jacket"."""
        return self.noun not in ("", self.name) and not self.is_description

    def iterate_clauses(self) -> Iterator["Clause"]:
        """Yield this clause and, recursively, its anchor and its exclusion."""
        yield self
        for child in (self.anchor, self.exclusion):
            if child is not None:
                yield from child.iterate_clauses()
