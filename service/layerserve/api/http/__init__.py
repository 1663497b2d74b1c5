"""HTTP handling that all routes share: authentication, request bodies, responses and routing."""
