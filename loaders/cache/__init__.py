"""Prepared pixels, latents and embeddings on disk. docs/caches.md gives the format."""
