"""`/v1/fine_tuning`, as OpenAI defines it."""
