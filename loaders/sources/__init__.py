"""Datasets on disk, in shards or in memory -> one table of samples. docs/architecture.md follows the steps."""
