from hdc_venice.data import Record, Target
from hdc_venice.data.transforms.pairs import join_with_partner


def test_join_with_partner_joins_only_records_with_other_targets():
    cup, dog = (Target([[index, 0, 9, 0, 9, 9]], name) for index, name in enumerate(("cup", "dog")))
    targets_by_expression = {"left cup": (cup,), "the mug": (cup,), "a dog": (dog,), "a cat": ()}
    records = [
        Record(index, "a.png", *pair) for index, pair in enumerate(targets_by_expression.items())
    ]
    joined = join_with_partner(records[0], records)
    assert joined.expression == "left cup and a dog"
    assert joined.targets == (cup, dog)
    assert join_with_partner(records[0], records[:2]) is None
    assert join_with_partner(records[3], records) is None
