"""Model versions: lookup, caching in memory, publishing, administration and the quality gate."""
