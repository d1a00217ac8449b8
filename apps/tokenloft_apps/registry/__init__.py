"""The models that are served, and their prices."""
