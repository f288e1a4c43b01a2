"""Keeps what fields make on disk: get many, make the missing, put. docs/architecture.md gives the format."""
