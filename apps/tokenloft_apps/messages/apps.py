from django.apps import AppConfig


class MessagesConfig(AppConfig):
    name = "tokenloft_apps.messages"
    label = "anthropic_messages"  # django.contrib.messages has the default label
