"""Fields that wrap another and keep its results on disk. docs/caches.md gives the format."""
