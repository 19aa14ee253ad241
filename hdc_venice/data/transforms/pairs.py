"""Making multi-target samples from single-target data, by joining two expressions with "and"."""

import random
from collections.abc import Iterable

from hdc_venice.data.record import Record


def join_with_partner(record: Record, others: Iterable[Record]) -> Record | None:
    """Join `record` with one of `others` that refers to other objects. None if there is none.

    The choice depends only on `record.id`, so that a frozen text encoder has few expressions to
    encode.
    """
    partners = [
        other
        for other in others
        if other.targets and not any(target in record.targets for target in other.targets)
    ]
    if not (record.targets and partners):
        return None
    partner = random.Random(str(record.id)).choice(partners)
    return record._replace(
        expression=f"{record.expression} and {partner.expression}",
        targets=record.targets + partner.targets,
        ignore=record.ignore + partner.ignore,
    )
