"""One module for each list in the navigation."""
