from hdc_venice.venice.objects import from_objects
from tests.venice.objects import make_objects


def test_from_objects_proposes_distinct_objects_and_their_unions():
    candidates = from_objects(make_objects([3.0, 2, 0, 1]))
    mask_widths = (candidates.logits[0, :, 0] > 0).sum(1).tolist()
    widths = dict(zip(candidates.names, mask_widths, strict=True))
    assert [widths[f"the {rank} object"] for rank in ("likeliest", "second", "third")] == [6, 4, 2]
    assert [widths[f"the {count} likeliest objects"] for count in ("two", "three")] == [10, 12]
    union_index = candidates.names.index("the two likeliest objects")
    assert candidates.objects[0, union_index].tolist() == [True, False, False, True]


def test_from_objects_embeds_mean_object_features_and_the_expression():
    candidates = from_objects(make_objects([3.0, 2, 0, 1]))
    union_index = candidates.names.index("the two likeliest objects")
    assert candidates.embeddings[0, union_index, -3:].tolist() == [1.5, 1, 1]


def test_from_objects_default_follows_the_no_target_logit():
    assert from_objects(make_objects([3.0, 2, 0, 1])).default.tolist() == [0]
    candidates = from_objects(make_objects([3.0, 2, 0, 1], no_target_logit=1.0))
    _, no_target = candidates.gather_selected(candidates.default)
    assert no_target.all()
