"""Turns files' bytes into pixels, latents or sizes.

A picture is opened (`decode`), given a crop (`crop`) and rendered into a batch (`render`). The native kernel does as
much of that as it can. Libraries do the rest, and they alone decide what is damaged.
"""
