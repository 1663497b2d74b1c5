"""The inference path that every transport uses."""
