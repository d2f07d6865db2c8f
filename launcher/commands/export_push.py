"""`gacc export --push`: an export as one commit to a repository on the Hugging Face hub."""

import contextlib
import fnmatch
import re
from collections.abc import Collection, Iterator
from functools import cached_property

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.utils import RepositoryNotFoundError, validate_repo_id  # type: ignore[attr-defined]

from gacc.launcher.checkpoint.published import Files
from gacc.launcher.errors import InputError
from gacc.launcher.io import export_files, text

_TIMEOUT_SECONDS = 20


class PushFailed(Exception):
    """Why an upload did not happen, as whole sentences with no secret in them."""


class Repository:
    def __init__(self, name: str, public: bool) -> None:
        """Refuses a bad name and a missing login, without asking the hub."""
        try:
            validate_repo_id(name)
        except ValueError:
            raise InputError(
                f"--push cannot be {name!r}. Valid: NAME or OWNER/NAME, of up to 96 letters, digits and single "
                "marks (- _ .), as in my-team/my-model."
            ) from None
        token = get_token()
        if not token:
            raise InputError("--push needs a login to the hub. Set HF_TOKEN to a write token, or run `hf auth login`.")
        self._name = name
        self._public = public
        self._token = token
        self._api = HfApi(token=token)

    @cached_property
    def id(self) -> str:
        """The name with its owner."""
        return self._name if "/" in self._name else f"{self._api.whoami()['name']}/{self._name}"

    @property
    def url(self) -> str:
        return _without_logins(f"{self._api.endpoint}/{self.id}")

    def check(self, is_adapter: bool, base: object) -> None:
        """Refuses a repository that the export must not go to. If the hub does not tell, `push` will say why."""
        with contextlib.suppress(PushFailed), self._explained():
            if isinstance(base, str) and base.partition("@")[0].lower() == self.id.lower():
                raise InputError(f"--push: {self.id} is this run's base, which is never written to. Use another name.")
            self._existing(is_adapter)

    def push(self, files: Files, message: str) -> None:
        """Uploads `files`, and removes the older files that a loader would read with them."""
        with self._explained():
            self._api.create_repo(self.id, private=not self._public, exist_ok=True)
            existing = self._existing(export_files.ADAPTER[0] in files)
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationDelete(name) for name in _stale(existing, files)),
                *(CommitOperationAdd(name, content) for name, content in files.items()),
            ]
            self._api.create_commit(self.id, operations, commit_message=message)

    def _existing(self, is_adapter: bool) -> list[str]:
        """The files that the repository has. Refuses one of the other visibility, or with the other kind of model."""
        try:
            info = self._api.model_info(self.id, timeout=_TIMEOUT_SECONDS)
        except RepositoryNotFoundError:
            return []
        if not info.private and not self._public:
            raise InputError(f"--push: {self.id} exists and is public. Add --public, or use another name.")
        if info.private and self._public:
            raise InputError(
                f"--public: {self.id} exists and is private, and making it public would show all its earlier commits. "
                "Change that in its settings on the hub, leave out --public, or use another name."
            )
        names = [file.rfilename for file in info.siblings or ()]
        if others := _matching(names, export_files.WHOLE_MODEL if is_adapter else export_files.ADAPTER):
            kind = "a whole model" if is_adapter else "an adapter"
            raise InputError(
                f"--push: {self.id} holds {kind} ({others[0]}), which loaders would combine with this export. "
                "Use another name."
            )
        return names

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # The classes depend on the version of the hub's HTTP client.
            raise PushFailed(self._reason(error)) from None

    def _reason(self, error: BaseException) -> str:
        while getattr(error, "response", None) is None and error.__cause__ and isinstance(error, RuntimeError):
            error = error.__cause__  # The client wraps what goes wrong with one file.
        status = getattr(getattr(error, "response", None), "status_code", None)
        said = getattr(error, "server_message", None) if status else f"{type(error).__name__}: {error}"
        said = _without_logins(str(said or "no reason given").replace(self._token, "***"))
        detail = " ".join(said.split())[:300].rstrip(".")
        if status is None:
            return f"The upload to {self._name} failed ({text.printable(detail)})."
        reason = f"The hub refused the upload to {self._name} (HTTP {status}: {text.printable(detail)})."
        if status in (401, 403, 404):
            reason += " Check that the token is valid, and may write to that owner's repositories."
        return reason


def _stale(existing: Collection[str], new: Collection[str]) -> list[str]:
    """The files that a loader would read with the new ones, such as the shards of an earlier export."""
    patterns = [pattern for group in export_files.GROUPS if _matching(new, group) for pattern in group]
    return [name for name in _matching(existing, patterns) if name not in new]


def _without_logins(message: str) -> str:
    """The URLs in a message lose their passwords and their queries, which may be signatures."""
    message = re.sub(r"://[^/\s]*@", "://", message)
    return re.sub(r"(://[^?\s]*)\?\S*", r"\1", message)


def _matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
