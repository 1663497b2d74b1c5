"""The durable store: its records, its commit protocol, and the file system and S3 backends."""
