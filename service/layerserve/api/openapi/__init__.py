"""The OpenAPI documents of the server and of each model."""
