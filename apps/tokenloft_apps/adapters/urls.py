from django.urls import path

from tokenloft_apps.adapters import api, dialects

urlpatterns = [
    path("v1/adapters", api.AdaptersView.as_view()),
    path("v1/adapters/<path:name>/content", api.AdapterContentView.as_view()),
    path("v1/adapters/<path:name>", api.AdapterView.as_view()),
    path("v1/load_lora_adapter", dialects.VllmLoad.as_view()),
    path("v1/unload_lora_adapter", dialects.VllmUnload.as_view()),
    path("v1/lora/load", dialects.LoraLoad.as_view()),
    path("v1/lora/unload", dialects.LoraUnload.as_view()),
    path("v1/soft_prompt/load", dialects.SoftPromptLoad.as_view()),
    path("v1/soft_prompt/unload", dialects.SoftPromptUnload.as_view()),
]
