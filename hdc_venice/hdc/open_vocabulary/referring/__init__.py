"""The referring head, which chooses among the object proposals with evidence from SigLIP 2."""
