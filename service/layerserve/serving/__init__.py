"""The transport-independent part of the server. It does not import FastAPI or Starlette."""
