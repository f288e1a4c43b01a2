"""What a source's settings choose: keys, joins, filters, splits and captions. It works alike for every layout."""
