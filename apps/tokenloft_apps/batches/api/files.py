"""`/v1/files`"""

from typing import Any

from django.db import connection
from django.http import FileResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from tokenloft_apps.batches import files
from tokenloft_apps.batches.models import FILE_LIFE_SECONDS
from tokenloft_apps.errors import ApiError
from tokenloft_apps.paging import NewestFirstQuery, list_of, page_by_age
from tokenloft_apps.schemas import Deleted, Schema, UnixTime, constant
from tokenloft_apps.tenants.permissions import MayInfer, request_caller


class Expiry(Schema):
    anchor = serializers.ChoiceField(["created_at"], default="created_at")
    seconds = serializers.IntegerField(min_value=3600, max_value=FILE_LIFE_SECONDS, default=FILE_LIFE_SECONDS)


class NewFile(Schema):
    file = serializers.FileField()
    purpose = serializers.ChoiceField(
        ["batch"], error_messages={"invalid_choice": "files here serve only as the input of batches. Send 'batch'."}
    )
    expires_after = Expiry(required=False)


class FileQuery(NewestFirstQuery):
    limit = serializers.IntegerField(min_value=1, max_value=10_000, default=10_000)
    purpose = serializers.CharField(required=False)


class FileObject(Schema):
    object = constant("file")
    id = serializers.CharField()
    bytes = serializers.IntegerField(source="size")
    filename = serializers.CharField()
    purpose = serializers.CharField(help_text="`batch` or `batch_output`.")
    status = constant("processed")
    created_at = UnixTime()
    expires_at = UnixTime()


class _Download(FileResponse):
    block_size = 256 * 2**10  # each block is a trip to another thread


class FilesView(APIView):
    permission_classes = [MayInfer]
    parser_classes = [MultiPartParser]

    @extend_schema(operation_id="files_list", parameters=[FileQuery], responses=list_of(FileObject))
    def get(self, request: Request) -> Response:
        project_id, query = request_caller(request).project_id, FileQuery.read_query(request)
        found = files.visible_to(project_id)
        if "purpose" in query:
            found = found.filter(purpose=query["purpose"])
        return page_by_age(FileObject, found, query, project_id=project_id)

    @extend_schema(request=NewFile, responses=FileObject)
    def post(self, request: Request) -> Response:
        if not request.content_type.startswith("multipart/form-data"):
            raise ApiError(400, "Send file and purpose as multipart/form-data.", param="file")
        sent: Any = request.data
        expiry = {name: sent.get(f"expires_after[{name}]") for name in ("anchor", "seconds")}
        fields = NewFile.read({**sent.dict(), "expires_after": expiry})
        project_id, upload = request_caller(request).project_id or "", fields["file"]
        file = files.upload(project_id, upload.name, upload.file, fields["expires_after"]["seconds"])
        return Response(FileObject(file).data)


class FileView(APIView):
    permission_classes = [MayInfer]

    @extend_schema(responses=FileObject)
    def get(self, request: Request, file_id: str) -> Response:
        return Response(FileObject(files.find(request_caller(request).project_id, file_id)).data)

    @extend_schema(responses=Deleted)
    def delete(self, request: Request, file_id: str) -> Response:
        files.delete(files.find(request_caller(request).project_id, file_id))
        return Response(Deleted({"object": "file", "id": file_id}).data)


class FileContentView(APIView):
    permission_classes = [MayInfer]

    @extend_schema(responses={(200, "application/octet-stream"): bytes})
    def get(self, request: Request, file_id: str) -> FileResponse:
        file = files.find(request_caller(request).project_id, file_id)
        connection.close()  # or a slow download would keep it from the pool
        return _Download(
            files.open_content(file),
            as_attachment=True,
            filename=file.filename,
            content_type="application/octet-stream",
        )
