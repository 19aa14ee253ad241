"""`TunedVocabulary`: the names that the fine-tuned network predicts.

All other names go to the pretrained open-vocabulary model. A clause is one parsed noun phrase.
"""

from collections.abc import Iterable
from typing import NamedTuple

from hdc_venice.data.record import Record
from hdc_venice.hdc.open_vocabulary import lexicon
from hdc_venice.hdc.open_vocabulary.clause import Clause
from hdc_venice.hdc.open_vocabulary.parsing import parse_expression


class TunedVocabulary(NamedTuple):
    """What the training expressions name, in the singular. The field names are keys of a file."""

    nouns: list[str]  # Without adjectives, such as "blood cell".
    # For a name such as "red blood cell", the training expression for all of its instances.
    plural_expressions: dict[str, str]

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> "TunedVocabulary":
        """Collect the names that have a target. One that is always absent cannot be learned."""
        nouns = set()
        plural_expressions = {}
        for expression in sorted({record.expression for record in records if record.targets}):
            for clause in parse_expression(expression):
                nouns.add(_get_singular_noun(clause))
                if clause.text == f"every {clause.name}":
                    plural_expressions[_singularize_name(clause.name)] = clause.text
        return cls(sorted(nouns), plural_expressions)

    def covers_clause(self, clause: Clause) -> bool:
        """Whether its noun ends with one of `nouns`: "tank" covers "oil tank", but not "tanker"."""
        padded_noun = f" {_get_singular_noun(clause)}"
        return any(padded_noun.endswith(f" {noun}") for noun in self.nouns)

    def get_plural_expression(self, clause: Clause) -> str | None:
        """Return the expression for all instances of its name, if geometry can select from them."""
        if clause.relation in ("part", "attribute"):
            return None
        return self.plural_expressions.get(_singularize_name(clause.name))


def _get_singular_noun(clause: Clause) -> str:
    return _singularize_name(clause.noun or clause.name)


def _singularize_name(name: str) -> str:
    modifiers, separator, head = name.rpartition(" ")
    return modifiers + separator + lexicon.singularize_noun(head)
