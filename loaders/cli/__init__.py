"""The `loaders` command."""
