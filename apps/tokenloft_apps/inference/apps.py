from django.apps import AppConfig

from tokenloft_apps.inference.queues import Queues


class InferenceConfig(AppConfig):
    name = "tokenloft_apps.inference"

    def ready(self) -> None:
        self.queues = Queues()
