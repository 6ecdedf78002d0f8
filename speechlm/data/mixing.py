"""From the shares that corpora are to have to the passes over each in an epoch."""

from collections.abc import Mapping


def passes(
    sizes: Mapping[str, int], shares: Mapping[str, float | None], temperature: float
) -> dict[str, float]:
    """An epoch stays as large as all of them together.

    Those with no share divide the rest, each by its size to the power of 1 / `temperature`.
    """
    total = sum(sizes.values())
    wanted = {name: share for name in sizes if (share := shares[name]) is not None}
    free = {name: size for name, size in sizes.items() if name not in wanted}
    powers = {name: (size / max(free.values())) ** (1 / temperature) for name, size in free.items()}
    rest = 1 - sum(wanted.values())
    wanted |= {name: rest * power / sum(powers.values()) for name, power in powers.items()}
    return {name: wanted[name] / sum(wanted.values()) * total / sizes[name] for name in sizes}
