"""Settings for signing in to the console with OpenID Connect."""

from typing import Annotated

from msgspec import Meta, Struct

CLIENT_SECRET_VARIABLE = "EGOWATCH_OIDC_CLIENT_SECRET"


class OidcSettings(Struct, frozen=True, kw_only=True):
    oidc_issuer: Annotated[
        str | None, Meta(description="The OpenID Connect provider's issuer URL, for the console.")
    ] = None
    oidc_client_id: Annotated[
        str | None,
        Meta(
            description=f"The client id. The secret is read from {CLIENT_SECRET_VARIABLE}[_FILE]."
        ),
    ] = None
    oidc_redirect_url: Annotated[
        str | None,
        Meta(description="https://CONSOLE_HOST/sign-in/callback. Optional on a loopback address."),
    ] = None
    oidc_analyst: Annotated[
        tuple[str, ...], Meta(description="A value of the role claim that grants the analyst role.")
    ] = ()
    oidc_viewer: Annotated[
        tuple[str, ...], Meta(description="A value of the role claim that grants the viewer role.")
    ] = ()
    oidc_role_claim: Annotated[
        str, Meta(description="The ID token's claim of roles or groups. Dots select nested claims.")
    ] = "roles"
    oidc_name_claim: Annotated[
        str, Meta(description="The ID token's claim that names a user uniquely.")
    ] = "preferred_username"
    oidc_scope: Annotated[str, Meta(description="The scopes to request.")] = "openid profile email"
