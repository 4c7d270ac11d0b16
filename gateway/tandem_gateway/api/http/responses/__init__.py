"""/v1/responses, without stored state. It is translated to and from a chat request."""
