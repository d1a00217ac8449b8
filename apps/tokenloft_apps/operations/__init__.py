"""Running the service: probes, metrics, each replica's reports, the schedule and backups."""
