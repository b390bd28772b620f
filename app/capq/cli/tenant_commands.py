"""The commands that add, change, list and remove tenants while the broker runs."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from capq.cli.options import assignment, broker_option

if TYPE_CHECKING:
    from capq.cli.remote import Remote

_name = click.argument("name")
_set = click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="A tenant's setting, as in the configuration: weight=3, pools=chat,embed or budget.spend=500.",
)


@click.group(short_help="Add, change, list or remove tenants while the broker runs.")
def tenant() -> None:
    """Manage tenants while the broker runs.

    Each command returns once its change is in the store, and the frontends have it. A tenant of the
    configuration is changed there.
    """


@tenant.command("add")
@_name
@_set
@broker_option
def add_tenant(name: str, settings: tuple[str, ...], remote: Remote) -> None:
    """Add a tenant. Once there is one, every request needs a key."""
    import shlex

    answer = remote.change("SetTenant", name=name, settings_json=_as_json(settings), must_be_new=True)
    click.echo(f"Added tenant {name}; `capq key create {shlex.quote(name)}` gives it a key")
    if answer.is_first:
        click.echo("Note: this is the first tenant, so every request needs a key from now on", err=True)


@tenant.command("set")
@_name
@_set
@click.option("--unset", metavar="KEY", multiple=True, help="Restore a default, as --set KEY=null does.")
@broker_option
def set_tenant(name: str, settings: tuple[str, ...], unset: tuple[str, ...], remote: Remote) -> None:
    """Change some of a tenant's settings. The others stay."""
    if not (settings or unset):
        raise click.UsageError("Name a change, as in --set weight=3 or --unset budget.")
    if any("=" in each or not each.strip() for each in unset):
        raise click.BadParameter("write it like --unset budget", param_hint="--unset")
    changes = (*(f"{each}=null" for each in unset), *settings)
    remote.change("SetTenant", name=name, settings_json=_as_json(changes), must_exist=True)
    now = next((each.settings_json for each in remote.call("ListTenants").tenants if each.name == name), "{}")
    click.echo(f"Changed tenant {name}. It has {' '.join(_assignments(json.loads(now))) or 'the defaults'}")


@tenant.command("list")
@click.option("--json", "as_json", is_flag=True, help='Print {"tenants": [...]}.')
@broker_option
def list_tenants(as_json: bool, remote: Remote) -> None:
    """List the tenants, with the settings that differ from their defaults."""
    tenants = [
        {"name": each.name, "is_configured": each.is_configured, "settings": json.loads(each.settings_json)}
        for each in remote.call("ListTenants").tenants
    ]
    if as_json:
        click.echo(json.dumps({"tenants": tenants}))
    elif tenants:
        from capq.cli import plain_text

        click.echo(plain_text.table([("Tenant", "From", "Settings"), *map(_row, tenants)]))
    else:
        click.echo("There are no tenants. Add one with `capq tenant add NAME`.")


@tenant.command("remove")
@_name
@click.option(
    "--allow-anyone", is_flag=True, help="Remove even the last one, so that no request needs a key."
)
@broker_option
def remove_tenant(name: str, allow_anyone: bool, remote: Remote) -> None:
    """Remove a tenant, and revoke its keys. Its open requests finish, and its usage stays."""
    remote.change("RemoveTenant", name=name, allow_anyone=allow_anyone)
    click.echo(f"Removed tenant {name}, and revoked its keys")


def _as_json(settings: tuple[str, ...]) -> str:
    """Builds a tree of text, as a server's --set does. The broker checks it."""
    if not settings:
        return "{}"
    from capq.config.document import ConfigError, Document

    document = Document(os.environ)
    for text in settings:
        key, value, origin = assignment(text, example="budget.spend=500")
        if not value:  # An unset variable of the shell must not lift a limit.
            cause = f"{text.strip()} has no value; `null` restores the default"
            raise click.BadParameter(cause, param_hint=origin)
        try:
            document.set(key, None if value == "null" else value, origin)
        except ConfigError as error:
            raise click.UsageError(str(error)) from None
    return json.dumps(document.tree)


def _row(tenant: dict[str, Any]) -> tuple[str, ...]:
    source = "configuration" if tenant["is_configured"] else "run time"
    return tenant["name"], source, " ".join(_assignments(tenant["settings"])) or "-"


def _assignments(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Spells settings as --set takes them."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _assignments(value, f"{prefix}{key}.")
        elif isinstance(value, float):
            yield f"{prefix}{key}={value:.15g}"
        else:
            yield f"{prefix}{key}={','.join(value) if isinstance(value, list) else value}"
