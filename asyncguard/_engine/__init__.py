"""The read path, flights, background refresh and the life of a filter."""
