"""What is learned, on disk: artifacts in our format, and the cache."""
