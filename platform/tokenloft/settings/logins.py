"""How people sign in to the dashboard."""

import csv
from urllib.parse import urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured

from tokenloft.environment import number

env = environ.Env()


def _text(name: str, default: str = "") -> str:
    # Through ENVIRON, because django-environ reads a value that starts with "$" as another variable's name.
    return str(env.ENVIRON.get(f"TOKENLOFT_{name}", "")).strip() or default


def _groups(name: str) -> list[str]:
    """Separated by commas. A name that holds one, as an LDAP name does, stands in double quotes."""
    return [group.strip() for group in next(csv.reader([_text(name)], skipinitialspace=True)) if group.strip()]


LOGIN_REDIRECT_URL = "/admin/"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]

OIDC_ISSUER = _text("OIDC_ISSUER").removesuffix("/.well-known/openid-configuration")
OIDC_CLIENT_ID = _text("OIDC_CLIENT_ID")
OIDC_CLIENT_SECRET = _text("OIDC_CLIENT_SECRET")  # empty for a public client
OIDC_SCOPES = " ".join(dict.fromkeys(["openid", *_text("OIDC_SCOPES", "email profile").replace(",", " ").split()]))
OIDC_GROUPS_CLAIM = _text("OIDC_GROUPS_CLAIM", "groups")
OIDC_OPERATOR_GROUPS = _groups("OIDC_OPERATOR_GROUPS")
OIDC_ALLOWED_GROUPS = _groups("OIDC_ALLOWED_GROUPS")
OIDC_SESSION_SECONDS = number("TOKENLOFT_OIDC_SESSION_SECONDS", 12 * 3600, least=60)
if bool(OIDC_ISSUER) != bool(OIDC_CLIENT_ID):
    raise ImproperlyConfigured("Single sign-on needs both TOKENLOFT_OIDC_ISSUER and TOKENLOFT_OIDC_CLIENT_ID.")
_issuer = urlsplit(OIDC_ISSUER)
_is_local = _issuer.scheme == "http" and _issuer.hostname in ("localhost", "127.0.0.1", "::1")
if OIDC_ISSUER and not (_is_local or (_issuer.scheme == "https" and _issuer.hostname)):
    raise ImproperlyConfigured("TOKENLOFT_OIDC_ISSUER must start with https://, unless the provider is on localhost.")

_password_login = _text("PASSWORD_LOGIN", "true").lower()
PASSWORD_LOGIN = _password_login in env.BOOLEAN_TRUE_STRINGS
if not PASSWORD_LOGIN and _password_login not in ("false", "off", "no", "n", "0"):
    raise ImproperlyConfigured("TOKENLOFT_PASSWORD_LOGIN must be true or false.")
if not (PASSWORD_LOGIN or OIDC_ISSUER):
    raise ImproperlyConfigured("With TOKENLOFT_PASSWORD_LOGIN off, nobody can log in without TOKENLOFT_OIDC_ISSUER.")

# A session lasts only while the backend that began it is listed.
AUTHENTICATION_BACKENDS = [
    *(["django.contrib.auth.backends.ModelBackend"] if PASSWORD_LOGIN else []),
    *(["tokenloft_apps.tenants.identities.SingleSignOnBackend"] if OIDC_ISSUER else []),
]
