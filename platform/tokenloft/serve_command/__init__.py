"""What `tokenloft serve` does around the HTTP server: its flags, its start and stop, and its first output."""
