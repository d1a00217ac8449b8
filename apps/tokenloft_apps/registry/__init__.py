"""The desired models and their prices, the live replicas, and this process's engines."""
