"""Builds the page as a tree, so that no text can ever become markup."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from loaders.cli.terminal import printable


def tag(name: str, /, *content: Element | str, **attributes: object) -> Element:
    """In an attribute's name, an underscore stands for a hyphen, and a last one is dropped."""
    element = Element(
        name, {key.rstrip("_").replace("_", "-"): printable(str(value)) for key, value in attributes.items()}
    )
    for part in content:
        if isinstance(part, Element):
            element.append(part)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(part)
        else:
            element.text = (element.text or "") + printable(part)
    return element
