"""Which paths are the API's, and which are pages for a browser."""


def is_api_path(path: str) -> bool:
    return path.lstrip("/").partition("/")[0] not in ("admin", "static")
