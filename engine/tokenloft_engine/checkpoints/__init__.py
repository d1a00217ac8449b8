"""Finding a checkpoint in a folder or on the hub, and reading its tensors."""
