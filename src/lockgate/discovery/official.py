"""The two official formats, server.json (2025-12-11) and the Server Card (v1), as types.

Each type but Listing refuses what the published JSON Schema refuses. As there, unknown fields are
allowed, null is not, and `format: uri` is only an annotation.
"""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from lockgate.protocol.errors import ServerError
from lockgate.protocol.text import reason
from lockgate.protocol.versions import CARD_SCHEMA

CARD_TYPE = "application/mcp-server-card+json"

T = TypeVar("T")
Name = Annotated[str, Meta(max_length=200, pattern=r"^[a-zA-Z0-9.-]+/[a-zA-Z0-9._-]+\Z")]
Line = Annotated[str, Meta(min_length=1, max_length=100)]
Url = Annotated[str, Meta(pattern=r"^https?://\S+\Z")]


class Part(Struct, kw_only=True, rename="camel"):
    pass


class Value(Part, kw_only=True):
    description: str = ""
    value: str | UnsetType = UNSET
    default: str | UnsetType = UNSET
    placeholder: str = ""
    choices: tuple[str, ...] = ()
    is_required: bool = False
    is_secret: bool = False
    format: Literal["string", "number", "boolean", "filepath"] | UnsetType = UNSET


class Template(Value, kw_only=True):
    variables: dict[str, Value] = {}


class Pair(Template, kw_only=True):
    """A header or an environment variable."""

    name: str


class Named(Template, kw_only=True, tag="named"):
    name: str
    value_hint: Any = None  # The schema has it for a positional argument only.
    is_repeated: bool = False


class Positional(Template, kw_only=True, tag="positional"):
    value_hint: str | UnsetType = UNSET
    is_repeated: bool = False

    def __post_init__(self) -> None:
        if self.value is UNSET and self.value_hint is UNSET:
            raise ValueError("A positional argument needs `value` or `valueHint`")


class Stdio(Part, tag="stdio"):
    pass


class Http(Part, tag="streamable-http"):
    url: Url
    headers: tuple[Pair, ...] = ()


class Sse(Http, tag="sse"):
    pass


class Package(Part, kw_only=True):
    registry_type: str
    identifier: str
    transport: Stdio | Http | Sse
    version: Annotated[str, Meta(min_length=1)] = ""
    registry_base_url: str = ""
    file_sha256: Annotated[str, Meta(pattern=r"^[a-f0-9]{64}\Z")] = ""
    runtime_hint: str = ""
    runtime_arguments: tuple[Named | Positional, ...] = ()
    package_arguments: tuple[Named | Positional, ...] = ()
    environment_variables: tuple[Pair, ...] = ()

    def __post_init__(self) -> None:
        if self.version == "latest":
            raise ValueError('`version` must be exact, not "latest"')


class Remote(Part, kw_only=True):
    type: Literal["streamable-http", "sse"]
    url: Url
    headers: tuple[Pair, ...] = ()
    variables: dict[str, Value] = {}


class CardRemote(Remote, kw_only=True):
    url: Annotated[str, Meta(pattern=r"^(https?://\S+|\{[a-zA-Z_][a-zA-Z0-9_]*\}\S*)\Z")]
    supported_protocol_versions: tuple[str, ...] = ()


class Icon(Part, kw_only=True):
    src: str
    mime_type: str = ""
    sizes: tuple[str, ...] = ()
    theme: Literal["light", "dark"] = "light"


class Repository(Part, kw_only=True):
    url: str
    source: str
    id: str = ""
    subfolder: str = ""


class Listing(Struct, kw_only=True):
    """What is needed of a server.json to run it. Each way to run is then checked separately."""

    name: Name
    description: str = ""
    version: str = ""
    packages: tuple[Any, ...] = ()
    remotes: tuple[Any, ...] = ()


class Card(Part, kw_only=True):
    name: Name
    description: Line
    version: Annotated[str, Meta(max_length=255)]
    title: Line = ""
    website_url: str = ""
    repository: Repository | UnsetType = UNSET
    schema: str = field(name="$schema")
    icons: tuple[Icon, ...] = ()
    remotes: tuple[CardRemote, ...] = ()
    meta: dict[str, Any] = field(default_factory=dict, name="_meta")

    def __post_init__(self) -> None:
        if self.schema != CARD_SCHEMA:
            raise ValueError(f"`$schema` must be {CARD_SCHEMA}")


def check(document: Any, kind: type[T], place: str) -> T:
    """An unverified document as `kind`. The error names the field that is wrong."""
    try:
        return msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise malformed(place, reason(error)) from None


def malformed(place: str, problem: str) -> ServerError:
    return ServerError(
        "manifest_invalid",
        f"The document is malformed: {problem}",
        stage="manifest",
        endpoint=place,
        remedy="Tell its publisher.",
    )
