"""A fine-tuned `hdc-open`: a trained object network for some names, and `hdc-open` for the rest."""
