"""Request and response fields that the HTTP API, the Python client and the commands share."""
