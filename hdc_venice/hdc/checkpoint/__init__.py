"""Model files, named models, and the conversion of CoHD checkpoints."""
