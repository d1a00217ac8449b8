"""The pages at /admin/: Django's admin with django-unfold, over the same services as the API."""
