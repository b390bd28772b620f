"""The commands that create, list, change and revoke keys while the broker runs."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from capq.cli import moments
from capq.cli.options import broker_option

if TYPE_CHECKING:
    from capq.cli.remote import Remote
    from capq.v1.tenants_pb2 import Key

PAGE_SIZE = 10_000
_TIMES = ("created_at", "expires_at", "revoked_at", "last_used_at")


def _expiry(text: str) -> int:
    return moments.expiry(text, time.time())


def _hash(text: str) -> str:
    if not text:  # The broker would make a new key.
        raise ValueError("it is empty")
    return text


_id = click.argument("key_id", metavar="ID")
_label = click.option("--label", metavar="TEXT", help="Who or what uses it.")
_WHEN = "A duration from now such as 90d, a date or time such as 2027-06-30 (at its start, in UTC)"


@click.group(short_help="Create, list, change or revoke API keys while the broker runs.")
def key() -> None:
    """Manage tenants' API keys while the broker runs.

    Each command returns once its change is in the store, and the frontends have it. The store keeps only
    the keys' hashes. A key of the configuration is changed there.
    """


@key.command("create")
@click.argument("tenant")
@_label
@click.option("--expires", type=_expiry, metavar="WHEN", help=f"{_WHEN}. [default: never]")
@click.option(
    "--hash",
    "key_hash",
    type=_hash,
    metavar="SHA256",
    help='Take over a key that clients have already, from `printf %s "$KEY" | sha256sum`.',
)
@click.option("--json", "as_json", is_flag=True, help='Print {"id": ..., "key": ..., ...}.')
@broker_option
def create_key(
    tenant: str, label: str | None, expires: int | None, key_hash: str | None, as_json: bool, remote: Remote
) -> None:
    """Create a key, and print it once.

    Only the key goes to standard output, so this works: KEY=$(capq key create TENANT)
    """
    answer = remote.change("CreateKey", tenant=tenant, label=label, expires_at=expires, key_hash=key_hash)
    made = answer.key
    if as_json:
        click.echo(json.dumps({"id": made.id, "key": answer.secret or None} | _fields(made)))
        return
    click.echo(f"Created {made.id} for tenant {tenant}. It {_lifetime(made)}.", err=True)
    if answer.secret:
        click.echo("Keep the key now, since capq cannot show it again:", err=True)
        click.echo(answer.secret)


@key.command("list")
@click.option("--tenant", metavar="NAME", help="Only this tenant's.")
@click.option("--json", "as_json", is_flag=True, help='Print {"keys": [...]}, with Unix seconds or null.')
@broker_option
def list_keys(tenant: str | None, as_json: bool, remote: Remote) -> None:
    """List the keys that were created at run time, with their states and last uses.

    A key is active, expired, revoked, or orphaned while its tenant is missing from the configuration.
    """
    tenants = {each.name for each in remote.call("ListTenants").tenants}
    keys = sorted(_all_keys(remote, tenant), key=lambda each: (each.tenant, each.created_at))
    if tenant and not keys and tenant not in tenants:
        raise click.ClickException(f"there is no tenant {tenant!r}; `capq tenant list` shows them")
    listed = [_fields(each, has_tenant=each.tenant in tenants) for each in keys]
    if as_json:
        click.echo(json.dumps({"keys": listed}))
    elif keys:
        from capq.cli import plain_text

        header = ("Id", "Tenant", "State", "Created (UTC)", "Expires", "Last used", "Label")
        click.echo(plain_text.table([header, *map(_row, listed)]))
    else:
        click.echo("No key was created at run time. Make one with `capq key create TENANT`.")


@key.command("set")
@_id
@_label
@click.option("--expires", type=_expiry, metavar="WHEN", help=f"{_WHEN}, now or never.")
@broker_option
def set_key(key_id: str, label: str | None, expires: int | None, remote: Remote) -> None:
    """Change a key's label or expiry. An expired key can be given more time."""
    if label is None and expires is None:
        raise click.UsageError("Name a change: --label or --expires.")
    changed = remote.change("SetKey", id=key_id, label=label, expires_at=expires).key
    click.echo(f"Changed {changed.id}. It {_lifetime(changed)}.")


@key.command("revoke")
@_id
@broker_option
def revoke_key(key_id: str, remote: Remote) -> None:
    """Revoke a key for good. Its open requests finish."""
    revoked = remote.change("SetKey", id=key_id, revoke=True).key
    click.echo(f"Revoked {revoked.id} of tenant {revoked.tenant}")


def _all_keys(remote: Remote, tenant: str | None) -> Iterator[Key]:
    token = None
    while token != "":
        page = remote.call("ListKeys", tenant=tenant, page_size=PAGE_SIZE, page_token=token)
        yield from page.keys
        token = page.next_page_token


def _state(key: Key, *, has_tenant: bool = True) -> str:
    if key.revoked_at:
        return "revoked"
    if 0 < key.expires_at <= time.time():
        return "expired"
    return "active" if has_tenant else "orphaned"


def _lifetime(key: Key) -> str:
    if (state := _state(key)) != "active":
        return f"is {state}"
    return f"expires at {moments.shown(key.expires_at)} UTC" if key.expires_at else "never expires"


def _fields(key: Key, *, has_tenant: bool = True) -> dict[str, Any]:
    names = {"id": key.id, "tenant": key.tenant, "label": key.label}
    times = {name: getattr(key, name) or None for name in _TIMES}
    return names | {"state": _state(key, has_tenant=has_tenant)} | times


def _row(fields: dict[str, Any]) -> tuple[str, ...]:
    times = (fields[name] for name in _TIMES if name != "revoked_at")
    shown = (moments.shown(each) if each else "never" for each in times)
    return fields["id"], fields["tenant"], fields["state"], *shown, fields["label"]
