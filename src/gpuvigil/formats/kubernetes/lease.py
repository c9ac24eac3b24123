"""The Lease object."""

from gpuvigil.formats.kubernetes.meta import ApiObject, Metadata


class LeaseSpec(ApiObject, frozen=True):
    holder_identity: str | None = None
    lease_duration_seconds: int = 0


class LeaseObject(ApiObject, frozen=True):
    metadata: Metadata = Metadata()
    spec: LeaseSpec = LeaseSpec()
