"""The parts that families share: attention, the cache, losses, and the glue to transformers."""
