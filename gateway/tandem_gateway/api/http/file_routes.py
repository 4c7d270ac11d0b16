"""OpenAI's files API."""

from fastapi import APIRouter, Request
from pydantic import ValidationError

from tandem_core.model.checkpoint import Json
from tandem_gateway.api.http.body.multipart import UploadForm
from tandem_gateway.api.http.errors import from_validation_errors
from tandem_gateway.api.http.schema import UploadFields
from tandem_gateway.media.files import FileStore, StoredFile

FILES_PATH = "/v1/files"


def file_routes(files: FileStore) -> APIRouter:
    routes = APIRouter(prefix=FILES_PATH)

    @routes.post("", openapi_extra={"requestBody": _form_schema()})
    async def upload_file(request: Request) -> Json:
        """Stores an image or a video, which messages can then name by its id."""
        form = UploadForm(request)
        with files.add(request.auth) as file:
            await files.fill(file, form.file_chunks())
            try:
                fields = UploadFields.model_validate(form.fields)
            except ValidationError as error:
                raise from_validation_errors(error.errors()) from None
            file.name, file.purpose = form.filename or file.id, fields.purpose
            file.lifetime_s = fields.lifetime_s
        return _file_object(file)

    @routes.get("/{file_id}")
    async def describe_file(file_id: str, request: Request) -> Json:
        """Returns a stored file's name, size and time of expiry."""
        return _file_object(files.find(file_id, request.auth))

    @routes.delete("/{file_id}")
    async def delete_file(file_id: str, request: Request) -> Json:
        """Deletes a file. Requests that are already using it continue."""
        files.delete(file_id, request.auth)
        return {"id": file_id, "object": "file", "deleted": True}

    return routes


def _file_object(file: StoredFile) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.source.size_bytes,
        "filename": file.name,
        "purpose": file.purpose,
        "status": "processed",
        "created_at": int(file.created_at),
        "expires_at": int(file.expires_at),
    }


def _form_schema() -> Json:
    """FastAPI cannot derive this, because the route reads the form itself."""
    form: Json = UploadFields.model_json_schema() | {"required": ["file"]}
    form["properties"]["file"] = {"type": "string", "format": "binary"}
    return {"required": True, "content": {"multipart/form-data": {"schema": form}}}
