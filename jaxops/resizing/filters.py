"""Interpolation filters, as functions of the distance from a sample in units of the filter's width."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jaxops.resizing.taps import TableArray


@dataclass(frozen=True)
class Filter:
    """An even function that is zero from `radius` on. Filters of one name are equal."""

    name: str
    radius: int = field(compare=False)
    profile: Callable[[TableArray], TableArray] = field(compare=False)

    def __call__(self, offset: TableArray) -> TableArray:
        distance = abs(offset)
        return offset.__array_namespace__().where(distance < self.radius, self.profile(distance), 0)

    def __repr__(self) -> str:
        return self.name


TRIANGLE = Filter("triangle", 1, lambda distance: 1 - distance)


def cubic(a: float) -> Filter:
    """Keys's cubic, whose slope at distance 1 is `a`."""

    def profile(u: TableArray) -> TableArray:
        # Factored so that the roots at 1 and 2 are exact.
        near = (u - 1) * (((a + 2) * u - 1) * u - 1)
        far = a * (u - 1) * (u - 2) ** 2
        return u.__array_namespace__().where(u < 1, near, far)

    return Filter(f"cubic({a!r})", 2, profile)


def lanczos(radius: int) -> Filter:
    def profile(u: TableArray) -> TableArray:
        xp = u.__array_namespace__()
        # sinc is only nearly zero at whole numbers, which would turn absent taps into present ones.
        return xp.where(u == xp.floor(u), u == 0, xp.sinc(u) * xp.sinc(u / radius))

    return Filter(f"lanczos{radius}", radius, profile)
