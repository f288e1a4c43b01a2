"""WebDataset tars and Parquet with embedded images, local or remote. docs/shards.md describes them.

`opening.py` takes these steps:

1. `locate.py` finds the shards.
2. `scanning.py` reads each shard once, with `tars.py` or `parquet.py`, and stores what it finds as a `Part`.
3. `pieces.py` joins the parts into one `StoredIndex`, which `filtering.py` may narrow into a second one.
4. `table.py` shows that index as a sample table.

`indexer.py` names the parts and indexes, and leaves out steps 2 and 3 where their results are stored. During a run,
`reader.py` reads the samples, and `fetcher.py` reads ahead.
"""
