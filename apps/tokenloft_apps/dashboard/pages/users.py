from importlib import import_module
from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth import password_validation, update_session_auth_hash
from django.contrib.auth.models import Group, User
from django.db.models import QuerySet
from django.http import HttpRequest
from unfold import widgets

from tokenloft_apps.dashboard import cells
from tokenloft_apps.dashboard.base import AdminBase, Command, actor_of
from tokenloft_apps.errors import ApiError
from tokenloft_apps.tenants import users
from tokenloft_apps.tenants.models import Project

import_module("django.contrib.auth.admin")  # which registers what the next line takes away
admin.site.unregister([Group, User])


class UserForm(forms.ModelForm[User]):
    new_password = forms.CharField(
        label="Password", strip=False, widget=widgets.UnfoldAdminPasswordWidget({"autocomplete": "new-password"})
    )
    projects = forms.ModelMultipleChoiceField(
        Project.objects.order_by("name"),
        required=False,
        widget=widgets.UnfoldAdminSelect2MultipleWidget,
        help_text="A member looks after these projects' keys and adapters, and sees their usage.",
    )

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fields["is_superuser"].label = "Operator"
        self.fields["is_superuser"].help_text = "Manages every project, the models and the users."
        self.fields["is_active"].help_text = "May log in."
        if self.instance.pk:
            self.initial["projects"] = list(self.instance.projects.all())
            self.fields["new_password"].required = False
            self.fields["new_password"].help_text = "Leave it empty to keep the present one."

    def clean_new_password(self) -> str:
        if password := self.cleaned_data["new_password"]:
            password_validation.validate_password(password)
        return str(password)


def _delete(request: HttpRequest, user: User, form: forms.Form) -> str:
    users.delete_user(actor_of(request), user)
    return f"The user “{user}” is deleted."


@admin.register(User)
class UserAdmin(AdminBase):
    form = UserForm
    list_display = ["username", "email", "role", "member_of", "last_seen"]
    search_fields = ["username", "email"]
    ordering = ["username"]
    fields = ["username", "email", "new_password", "projects", "is_superuser", "is_active"]
    add_label = "Add user"
    commands = [
        Command(
            label="Delete",
            explanation="They can no longer log in. Keys that they made go on working.",
            run=_delete,
            offered=lambda request, row: row != request.user,
            dangerous=True,
            in_list=False,
        )
    ]

    def get_queryset(self, request: HttpRequest) -> QuerySet[User]:
        rows: QuerySet[User] = super().get_queryset(request)
        return rows.prefetch_related("projects")

    def save_model(self, request: HttpRequest, obj: User, form: forms.BaseForm, change: bool) -> None:
        if obj == request.user and not (obj.is_superuser and obj.is_active):
            raise ApiError(400, "You would lock yourself out. Another operator can make this change.")
        if password := form.cleaned_data["new_password"]:
            obj.set_password(password)
        obj.is_staff = True  # Django's mark of those who may log in here
        actor, projects = actor_of(request), set(form.cleaned_data["projects"])
        users.save_user(actor, obj, form.changed_data)
        for project in projects ^ set(obj.projects.all()):
            users.set_membership(actor, project, obj, project in projects)
        if password and obj == request.user:
            update_session_auth_hash(request, obj)

    def role(self, user: User) -> str:
        if not user.is_active:
            return cells.badge("disabled", "idle")
        return cells.badge("operator", "busy") if user.is_superuser else cells.badge("member", "good")

    def member_of(self, user: User) -> str:
        return ", ".join(sorted(project.name for project in user.projects.all())) or cells.NONE

    @admin.display(description="Last login", ordering="last_login")
    def last_seen(self, user: User) -> str:
        return cells.when(user.last_login)
