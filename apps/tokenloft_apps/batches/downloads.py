"""A stored file as an HTTP reply, for the API and the dashboard."""

from django.db import connection
from django.http import FileResponse

from tokenloft_apps.batches import files
from tokenloft_apps.batches.models import File


class _Download(FileResponse):
    block_size = 256 * 2**10  # each block is a trip to another thread


def file_response(file: File) -> FileResponse:
    connection.close()  # or a slow download would keep it from the pool
    return _Download(
        files.open_content(file), as_attachment=True, filename=file.filename, content_type="application/octet-stream"
    )
