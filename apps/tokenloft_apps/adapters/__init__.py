"""The registry of adapters: who owns which, and where their versions are stored."""
