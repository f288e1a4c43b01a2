"""Adapters that deliver batches to a device. They never choose samples."""
