"""The bodies of the API's JSON responses, as its OpenAPI page describes them.

A rival is one of the candidate masks that the optional Venice re-ranker selects from.
"""

from pydantic import BaseModel, Field


class RleJson(BaseModel):
    """A mask as COCO RLE, which `pycocotools.mask.decode` reads."""

    size: tuple[int, int] = Field(description="The height and the width")
    counts: str = Field(description="The compressed run lengths")


class ObjectJson(BaseModel):
    score: float = Field(description="The probability that the expression refers to the object")
    category: str = Field(description="The model's name for the object")
    mask: RleJson = Field(description="The object's part of the prediction's mask")


class RivalJson(BaseModel):
    name: str = Field(description="How the candidate was made")
    no_target: bool = Field(description="Whether the candidate means that nothing matches")
    gain: float = Field(description="The change in IoU that Venice predicts, from -1 to 1")
    is_default: bool = Field(description="Whether it is the model's prediction before Venice")
    is_chosen: bool = Field(description="Whether Venice selected it")


class PredictionJson(BaseModel):
    expression: str = Field(description="The item of `sentences`")
    no_target: bool = Field(description="Whether the mask is empty")
    no_target_prob: float = Field(
        description="The model's probability that the expression refers to nothing. Venice, a "
        "threshold or a selection can override the decision, but not this value."
    )
    counts: dict[str, float] = Field(
        description="The model's raw estimate of the number of targets in each category"
    )
    lost_words: bool = Field(
        description="Whether the expression was truncated or has an unknown word"
    )
    reached_object_limit: bool = Field(
        description="Whether the prediction uses all of the model's object queries, so that "
        "further targets may be missing"
    )
    mask: RleJson = Field(description="All targets, at the size of the upright image")
    boxes: list[tuple[float, float, float, float]] = Field(
        description="Each object's x1, y1, x2, y2"
    )
    instances: list[ObjectJson] = Field(description="Empty if the model does not predict instances")
    rivals: list[RivalJson] = Field(
        description="Venice's candidates, which the field `rival` indexes. Empty without Venice."
    )


class PredictResponse(BaseModel):
    predictions: list[PredictionJson] = Field(description="One for each expression, in order")


class ErrorResponse(BaseModel):
    detail: str = Field(description="The cause of the error")
