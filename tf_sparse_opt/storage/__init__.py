"""Variables as they lie in memory: their copies, shards, regions and precision."""
