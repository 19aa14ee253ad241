"""From the logits of a model to a clean mask and its objects. It needs no torch."""
