"""Running jobs: locally or on Dask, in shards, and on after an interruption."""
