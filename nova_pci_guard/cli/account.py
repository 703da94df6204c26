"""The account that nova-compute runs as, for commands that run as root."""

from __future__ import annotations

import contextlib
import os
import pwd
from typing import Iterator

NOVA = 'nova'


def _service_account(state_path: str) -> pwd.struct_passwd | None:
    with contextlib.suppress(OSError, KeyError):
        owner = os.stat(state_path).st_uid
        if owner:
            return pwd.getpwuid(owner)
    with contextlib.suppress(KeyError):
        return pwd.getpwnam(NOVA)
    return None


@contextlib.contextmanager
def as_nova(state_path: str) -> Iterator[None]:
    """As the owner of state_path, or as "nova" where root owns it."""
    account = _service_account(state_path) if os.geteuid() == 0 else None
    if account is None:
        yield
        return
    group, groups = os.getegid(), os.getgroups()
    try:
        os.initgroups(account.pw_name, account.pw_gid)
        os.setegid(account.pw_gid)
        os.seteuid(account.pw_uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)


def can_write(path: str) -> bool:
    mode = os.W_OK | os.X_OK if os.path.isdir(path) else os.W_OK
    return os.access(path, mode, effective_ids=True)
