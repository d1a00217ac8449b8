"""Files and Batches. Celery tasks validate and finalize a batch; the servers run its lines."""
