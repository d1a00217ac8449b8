"""Limits, the ledger and reports. Inference calls `metering` and nothing else here."""
