from django.urls import URLPattern, re_path

from tokenloft_apps.operations import consumers

routes: list[URLPattern] = [
    re_path(r"^health\Z", consumers.HealthConsumer.as_asgi()),
    re_path(r"^health/live\Z", consumers.LivenessConsumer.as_asgi()),
    re_path(r"^version\Z", consumers.VersionConsumer.as_asgi()),
    re_path(r"^metrics\Z", consumers.MetricsConsumer.as_asgi()),
]
