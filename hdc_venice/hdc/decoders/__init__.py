"""The pixel decoders, the hierarchical semantic decoder (HSD) and mask aggregation (MMA)."""
