"""Background jobs: fits and asynchronous loads."""
