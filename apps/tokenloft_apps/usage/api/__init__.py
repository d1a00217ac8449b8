"""The routes for usage, costs, bills, single requests and spend alerts."""
