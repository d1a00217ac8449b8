"""Where jobs are trained: on a worker with the training queue, or beside a server while there is no such worker."""

import logging
import threading
from datetime import timedelta

from django.conf import settings
from django.db import Error, connection, transaction
from django.utils import timezone

from tokenloft_apps.finetuning import turns
from tokenloft_apps.finetuning.models import TrainingWorkerSighting
from tokenloft_apps.finetuning.supervisor import JobSupervisor

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
_STOP_SECONDS = 5.0


class Trainer:
    """Trains one job at a time."""

    def __init__(self, beside_server: bool) -> None:
        self._beside_server = beside_server
        self._busy = threading.Lock()
        self.stopping = threading.Event()  # once it is set, the running job goes back to the queue

    def take_turn(self) -> None:
        """Trains the next job for one turn. Returns at once if none waits, or if another thread is training."""
        if self.stopping.is_set() or not self._busy.acquire(blocking=False):
            return
        try:
            if turns.waiting().exists() and not self._gives_way():
                with transaction.atomic():
                    job = turns.claim_next()
                if job:
                    JobSupervisor(job, self.stopping, self._beside_server, self._gives_way).run()
        finally:
            self._busy.release()
            connection.close()

    def _gives_way(self) -> bool:
        return self._beside_server and worker_is_alive()


class ServerTrainer:
    """A thread of the server that supervises jobs. The training itself runs in another process, at low priority."""

    def __init__(self) -> None:
        self._trainer = Trainer(beside_server=True)
        self._thread = threading.Thread(target=self._run, name="training-supervisor", daemon=True)

    def start(self) -> None:
        if settings.TRAIN_WITHOUT_WORKER:
            self._thread.start()

    def stop(self) -> None:
        """Blocks until the running job is back in the queue, which usually takes less than a second."""
        self._trainer.stopping.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        while not self._trainer.stopping.wait(POLL_SECONDS):
            try:
                self._trainer.take_turn()
            except Error as error:  # the heartbeat reports an outage
                logger.debug("Fine-tuning must wait for the database: %s", error)
            except Exception:
                logger.exception("A fine-tuning job could not be supervised")


def record_worker_sighting() -> None:
    TrainingWorkerSighting.objects.update_or_create(id=1, defaults={"seen_at": timezone.now()})


def worker_is_alive() -> bool:
    recently = timezone.now() - timedelta(seconds=settings.LEASE_SECONDS)
    return bool(settings.CELERY_BROKER_URL) and TrainingWorkerSighting.objects.filter(seen_at__gt=recently).exists()
