"""Running the service: the record of replicas and workers, the schedule, metrics and backups."""
