"""The task of the training queue. Each worker that has the queue sends it every few seconds."""

from typing import Any

from celery import Task, shared_task

from tokenloft_apps.finetuning.trainers import Trainer, record_worker_sighting

QUEUE = "training"


class _TrainingTask(Task):  # type: ignore[misc]
    """Celery makes one instance in each process, so all the threads of a worker share one trainer."""

    def __init__(self) -> None:
        self.trainer = Trainer(beside_server=False)


@shared_task(base=_TrainingTask, bind=True, queue=QUEUE)  # type: ignore[untyped-decorator]
def train_next(task: Any) -> None:
    """It names no job: the database says whose turn it is, so a message that is lost or repeated does no harm."""
    record_worker_sighting()
    task.trainer.take_turn()
