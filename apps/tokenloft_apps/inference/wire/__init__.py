"""The parts of request and reply bodies that several routes share."""
