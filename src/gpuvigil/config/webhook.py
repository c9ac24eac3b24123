"""The settings of `gpuvigil webhook`."""

from msgspec import Struct, field


class WebhookConfig(Struct, frozen=True):
    image: str
    pull_secrets: tuple[str, ...] = field(name="image_pull_secret", default=())
    pull_policy: str = field(name="image_pull_policy", default="IfNotPresent")
    also_gate: tuple[str, ...] = ()
    give_way_after: float = 300.0
    listen: tuple[str | None, int] = (None, 8443)
