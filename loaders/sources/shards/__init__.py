"""WebDataset tars and Parquet with embedded images, local or remote. docs/shards.md describes them."""
