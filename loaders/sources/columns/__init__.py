"""What a source's columns decide: keys, joins, filters and captions. It works alike for every layout."""
