"""Works out a model's API, server and key, from its definition and the worker's environment."""

import os
from dataclasses import dataclass, field
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from perdure_activities.models.responses_settings import needs_chat
from perdure_protocol.errors import PermanentError
from perdure_protocol.records import digest
from perdure_strategies.agents.models import ALSO_SET, Api, Model

_SHORTEST_SECRET = 8


@dataclass(frozen=True)
class Defaults:
    url: str
    url_env: str
    key_envs: tuple[str, ...]


_OPENAI = Defaults("https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",))
DEFAULTS: dict[Api, Defaults] = {
    "chat": _OPENAI,
    "responses": _OPENAI,
    "anthropic": Defaults(
        "https://api.anthropic.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY",)
    ),
    "google": Defaults(
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    ),
}


@dataclass(frozen=True)
class Endpoint:
    """A server, and what is sent to it with each request. Equal endpoints share a connection."""

    api: Api
    url: str = field(repr=False)
    key_env: str | None = None
    key: str = field(default="", repr=False)
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    from_environment: bool = False
    """The code names no server, so what the environment holds for this API is meant for it."""

    @classmethod
    def of(cls, model: Model) -> "Endpoint":
        defaults = DEFAULTS[model.api or "chat"]
        url = model.base_url or os.environ.get(defaults.url_env, "").strip() or defaults.url
        key_env = model.api_key_env
        if not (key_env or model.base_url):
            key_env = next(filter(os.environ.get, defaults.key_envs), defaults.key_envs[0])
        return cls(
            model.api
            or ("responses" if _is_at(url, _OPENAI) and not needs_chat(model) else "chat"),
            url,
            key_env,
            os.environ.get(key_env, "").strip() if key_env else "",
            tuple((name, value.strip()) for name, value in model.headers.items()),
            from_environment=not model.base_url,
        )

    @property
    def host(self) -> str:
        """The only part of the URL that is safe to record: the rest may hold a password."""
        return _split(self.url).netloc.rpartition("@")[2]

    @property
    def base(self) -> str:
        """The URL without its query, which must follow the path that a client adds."""
        return self.url.partition("?")[0]

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(_split(self.url).query, keep_blank_values=True))

    @property
    def names_a_server(self) -> bool:
        return _split(self.url).scheme in ("http", "https") and bool(self.host)

    @property
    def is_providers_own(self) -> bool:
        return _is_at(self.url, DEFAULTS[self.api])

    def provider(self, model: Model) -> str:
        """A short name for whoever can read this model's signatures and other fields."""
        # A gateway serves many makers' models, under names such as "maker/model".
        maker = model.name.removeprefix("models/").rpartition("/")[0]
        return digest(self.api, self.host.lower(), _split(self.url).path.rstrip("/"), maker)[:8]

    def check(self, model: Model) -> None:
        if not self.names_a_server:
            raise PermanentError(
                f"The base URL of model '{model.name}' must begin with http:// or https://, and "
                f"name a server. Correct its `base_url` or {DEFAULTS[self.api].url_env}, and "
                "restart the worker."
            )
        if reserved := ALSO_SET.get(self.api, set()) & model.settings.keys():
            raise PermanentError(
                f"Model '{model.name}' uses the {self.api} API, where Perdure sets "
                f"{', '.join(sorted(reserved))}. Remove it from `settings`, and redeploy."
            )
        if self.key_env and not self.key and (model.api_key_env or self.is_providers_own):
            raise PermanentError(
                f"Model '{model.name}' needs an API key. Set {self.key_env} in the worker's "
                "environment, and restart the worker."
            )
        if not (self.key.isascii() and self.key.isprintable()):
            raise PermanentError(
                f"The API key of model '{model.name}' must be one line of ASCII text. Correct "
                f"{self.key_env}, and restart the worker."
            )

    def redact(self, text: str) -> str:
        secrets = [self.key, unquote(_split(self.url).password or "")]
        secrets += [value for name, value in self.query.items() if name != "api-version"]
        for _, value in self.headers:
            secrets += [value, value.rpartition(" ")[2]]  # A token may be quoted without "Bearer".
        for secret in sorted(secrets, key=len, reverse=True):
            # A shorter one is a placeholder such as "x", and replacing it would garble the text.
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[key]")
        return text

    def stray_headers(self, variable: str) -> list[str]:
        """The headers that an SDK takes from that variable, if they are not for this server."""
        lines = [] if self.from_environment else os.environ.get(variable, "").split("\n")
        return [line.partition(":")[0].strip() for line in lines if ":" in line]


def _split(url: str) -> SplitResult:
    """A URL's parts. Those of a malformed one are empty, for `check` to report."""
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        return urlsplit("")
    return parts


def _is_at(url: str, defaults: Defaults) -> bool:
    """Whether a URL is at the provider's own host, or at a regional one below it."""
    return f".{_split(url).hostname}".endswith(f".{_split(defaults.url).hostname}")
