"""Training scripts that use this package. docs/examples.md describes them."""
