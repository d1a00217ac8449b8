"""Deciding what each step computes: fairness between tenants, and who holds which pages. It imports no torch."""
