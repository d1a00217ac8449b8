"""The Responses API, and the responses that it stores."""
