"""A chat in the browser, billed to one of the user's projects like any other request."""

from asgiref.sync import async_to_sync
from django.contrib import admin
from django.http import Http404, HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from tokenloft_apps import database
from tokenloft_apps.dashboard import sessions
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference import targets
from tokenloft_apps.inference.consumers.calls import CallConsumer
from tokenloft_apps.tenants import users
from tokenloft_apps.tenants.authentication import caller_of
from tokenloft_apps.tenants.caller import Caller
from tokenloft_apps.tenants.models import DEFAULT_PROJECT_ID, ApiKey, Project


def playground(request: HttpRequest) -> HttpResponse:
    projects = {project.id: project for project in users.projects_of(request.user).filter(archived_at=None)}
    if (chosen := request.GET.get("project")) and chosen not in projects:
        raise Http404
    project = projects.get(chosen or DEFAULT_PROJECT_ID) or next(iter(projects.values()), None)
    try:
        names, obstacle = _chat_models(project), None
    except ApiError as refusal:
        names, obstacle = {}, refusal.message
    context = {"title": "Playground", "projects": projects.values(), "project": project, "names": names}
    context |= {"obstacle": obstacle, "wanted": request.GET.get("model")}
    return TemplateResponse(request, "dashboard/playground.html", admin.site.each_context(request) | context)


def _chat_models(project: Project | None) -> dict[str, list[str]]:
    if project is None:
        raise ApiError(404, "You are in no project yet. An operator can add you to one.")
    names: dict[str, list[str]] = {}
    for target in async_to_sync(targets.visible_to)(caller_of(ApiKey(project=project))):
        if target.model.generates and (target.adapter or target.name == target.model.name):
            names.setdefault("Adapters" if target.adapter else "Models", []).append(target.name)
    if not names:
        raise ApiError(404, "No chat model that this project may use is loaded.")
    return names


class PlaygroundChat(CallConsumer):
    """/v1/chat/completions, with a login in place of a key."""

    async def caller(self, scope: str | None = "inference") -> Caller:
        sessions.require_own_origin(self.scope)
        user = await sessions.logged_in_user(self.scope)
        return await database.write(users.playground_caller, user, self.scope["url_route"]["kwargs"]["project_id"])
