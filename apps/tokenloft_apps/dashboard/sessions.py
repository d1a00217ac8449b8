"""The dashboard's login, for the ASGI code that Django's middleware never sees."""

from importlib import import_module
from typing import Any

from django.conf import settings
from django.contrib import auth
from django.contrib.auth.models import User
from django.db import Error
from django.http import HttpRequest, parse_cookie

from tokenloft_apps import database
from tokenloft_apps.errors import ApiError


async def logged_in_user(scope: Any) -> User:
    cookies = "; ".join(value.decode("latin-1") for name, value in scope["headers"] if name == b"cookie")
    request = HttpRequest()
    request.session = import_module(settings.SESSION_ENGINE).SessionStore(
        parse_cookie(cookies).get(settings.SESSION_COOKIE_NAME)
    )
    try:
        user = await database.read(auth.get_user, request)
    except Error as error:
        raise database.unavailable() from error
    if not (isinstance(user, User) and user.is_active and user.is_staff):
        raise ApiError(403, "You are not logged in. Reload the page.", code="not_logged_in")
    return user


def require_own_origin(scope: Any) -> None:
    """A browser names the page behind every WebSocket and POST, so another site's cannot borrow the cookie."""
    headers = {name: value.decode("latin-1").lower() for name, value in scope["headers"]}
    origin = headers.get(b"origin", "")
    own = [f"{scheme}://{headers.get(b'host')}" for scheme in ("http", "https")]
    if origin not in (*own, *map(str.lower, settings.CSRF_TRUSTED_ORIGINS)):
        raise ApiError(403, "This request does not come from the dashboard's own pages.", code="wrong_origin")
