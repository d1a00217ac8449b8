from django.apps import AppConfig

from tokenloft_apps.registry.names import model_name_claimed


class AdaptersConfig(AppConfig):
    name = "tokenloft_apps.adapters"

    def ready(self) -> None:
        from tokenloft_apps.adapters.services import refuse_name_of_adapter

        model_name_claimed.connect(refuse_name_of_adapter)
