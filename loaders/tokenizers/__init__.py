"""Turns text into token ids."""

from loaders.tokenizers.simple import SimpleTokenizer
from loaders.tokenizers.yttm import YttmTokenizer

__all__ = ["SimpleTokenizer", "YttmTokenizer"]
