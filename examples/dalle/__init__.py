"""A small DALL-E, fed by `get_data`."""
