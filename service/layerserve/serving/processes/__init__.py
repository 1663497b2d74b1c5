"""Thread pools, child processes, and communication between the workers of one server."""
