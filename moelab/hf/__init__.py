"""Support for transformers models. transformers itself is imported on first use."""
