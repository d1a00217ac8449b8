"""All settings. What differs between installs comes from the environment."""

from typing import Any

import django_stubs_ext
import environ

from tokenloft.home import prepare_home, private_sqlite_file, stored_secret_key
from tokenloft_apps import __version__

django_stubs_ext.monkeypatch()  # lets ModelAdmin[Project] and its like be written at run time
env = environ.Env()

HOME = prepare_home(env.str("TOKENLOFT_HOME", ""))
# Through ENVIRON, because django-environ reads a value that starts with "$" as another variable's name.
SECRET_KEY = env.ENVIRON.get("TOKENLOFT_SECRET_KEY") or stored_secret_key(HOME)
REDIS_URL = env.str("REDIS_URL", "")
DEBUG = False

# No link or mail is built from the Host header, and every route that holds data needs a key or a login.
ALLOWED_HOSTS = env.list("TOKENLOFT_ALLOWED_HOSTS", default=["*"])
CSRF_TRUSTED_ORIGINS = env.list("TOKENLOFT_CSRF_TRUSTED_ORIGINS", default=[])

# Request bodies
MAX_BODY_BYTES = 256 * 2**10
MAX_INFERENCE_BYTES = env.int("TOKENLOFT_MAX_INFERENCE_BYTES", 16 * 2**20)
MAX_ADAPTER_BYTES = env.int("TOKENLOFT_MAX_ADAPTER_BYTES", 2**30)
MAX_ADAPTERS_PER_PROJECT = env.int("TOKENLOFT_MAX_ADAPTERS_PER_PROJECT", 1000)

LEDGER_RETENTION_DAYS = env.int("TOKENLOFT_LEDGER_RETENTION_DAYS", 400)  # 0 keeps every row

INSTALLED_APPS = [
    "tokenloft",
    "tokenloft_apps.tenants",
    "tokenloft_apps.registry",
    "tokenloft_apps.usage",
    "tokenloft_apps.inference",
    "tokenloft_apps.adapters",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "rest_framework",
    "drf_spectacular",
    "drf_spectacular_sidecar",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
ROOT_URLCONF = "tokenloft.urls"
ASGI_APPLICATION = "tokenloft.asgi.application"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
TIME_ZONE = "UTC"
USE_I18N = False

if env.str("DATABASE_URL", ""):
    _database: dict[str, Any] = env.db("DATABASE_URL")
else:
    _database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(private_sqlite_file(HOME))}
if _database["ENGINE"] == "django.db.backends.sqlite3":
    _database["OPTIONS"] = {
        # A deferred transaction that reads and then writes fails at once instead of waiting its turn.
        "transaction_mode": "IMMEDIATE",
        "timeout": 10,
        # With WAL, NORMAL loses no commit when the process dies, only when the machine does.
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
        **_database.get("OPTIONS", {}),
    }
DATABASES = {"default": _database}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

MEDIA_ROOT = HOME / "media"  # never served
FILE_UPLOAD_PERMISSIONS = 0o600
STATIC_URL = "/static/"
WHITENOISE_USE_FINDERS = True  # straight from the installed packages, with no collectstatic step

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["tokenloft_apps.tenants.permissions.KeyAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["tokenloft_apps.tenants.permissions.IsAdmin"],
    "DEFAULT_PARSER_CLASSES": ["tokenloft_apps.rest.JsonParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "tokenloft_apps.rest.IgnoreAccept",
    "DEFAULT_METADATA_CLASS": None,
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "EXCEPTION_HANDLER": "tokenloft_apps.rest.exception_handler",
    "COERCE_DECIMAL_TO_STRING": False,
}
SPECTACULAR_SETTINGS = {
    "TITLE": "Tokenloft management API",
    "VERSION": __version__,
    "SCHEMA_PATH_PREFIX": "/v1(/organization)?",
    "SERVE_INCLUDE_SCHEMA": False,
    "SERVE_AUTHENTICATION": [],
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": "SIDECAR",
    "SWAGGER_UI_SETTINGS": {"deepLinking": True, "validatorUrl": None},
}

# With no broker, `tokenloft_apps.usage.background` runs this schedule inside the server.
CELERY_BROKER_URL = REDIS_URL
CELERY_BEAT_SCHEDULE: dict[str, dict[str, Any]] = {
    "roll-up": {"task": "tokenloft_apps.usage.tasks.roll_up", "schedule": 30},
    "retention": {"task": "tokenloft_apps.usage.tasks.apply_retention", "schedule": 3600},
}
CELERY_BEAT_SCHEDULE_FILENAME = str(HOME / "celery-schedule")
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_HIJACK_ROOT_LOGGER = False

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "safe": {"class": "tokenloft.logs.SafeFormatter", "format": "%(asctime)s %(levelname)s %(message)s"}
    },
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "safe"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "WARNING"},
        "django.request": {"level": "ERROR"},  # a refusal is the caller's news, not the operator's
        **{
            name: {"level": env.str("TOKENLOFT_LOG_LEVEL", "INFO").upper()}
            for name in ("tokenloft", "tokenloft_apps", "tokenloft_engine", "tokenloft_kernels")
        },
    },
}
