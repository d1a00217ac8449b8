"""An OpenID Connect provider on loopback. It signs in whichever subject is typed into its form."""

from contextlib import contextmanager

import oidc_provider_mock
import pytest
from authlib.integrations.flask_oauth2.requests import FlaskOAuth2Request
from oidc_provider_mock._app import OpenIDCode


@contextmanager
def running_provider():
    """Gives its issuer URL."""
    with pytest.MonkeyPatch.context() as patch:
        _fit_to_authlib(patch)
        with oidc_provider_mock.run_server_in_thread() as server:
            yield f"http://localhost:{server.server_port}"


def _fit_to_authlib(patch):
    """oidc-provider-mock 0.3.4 uses names that the server side of Authlib 1.10 no longer has. Only the provider's
    classes change here, so the client under test is Authlib's own."""
    for name in "redirect_uri", "data":
        moved = property(lambda request, name=name: getattr(request.payload, name))
        patch.setattr(FlaskOAuth2Request, name, moved, raising=False)
    patch.setattr(OpenIDCode, "get_client_claims", lambda code, _: {"iss": code.get_jwt_config(None)["iss"]})
    patch.setattr(OpenIDCode, "resolve_client_private_key", lambda code, _: code.get_jwt_config(None)["key"])
