"""An emulated link between ranks: its two numbers. `traffic` and `network` turn them into times."""

import numbers
from dataclasses import dataclass, field

_LONGEST_LATENCY = 60


@dataclass(frozen=True)
class Link:
    """A message of n bytes takes `latency + n / bandwidth` seconds.

    Each rank has such a link, which sends and receives at the same time. With `between_nodes`,
    that one carries whatever leaves or enters a node, and the node's ranks share it.
    """

    latency: float
    bandwidth: float
    between_nodes: "Link | None" = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name, value in (("latency", self.latency), ("bandwidth", self.bandwidth)):
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise TypeError(f"A link's {name} must be a number, not {value!r}.")
        if not 0 <= self.latency <= _LONGEST_LATENCY:
            raise ValueError(
                f"A link's latency is in seconds, from 0 to {_LONGEST_LATENCY}, and can't be "
                f"{self.latency:g}. The latency comes first, and then the bandwidth."
            )
        if not self.bandwidth >= 1:
            raise ValueError(
                f"A link's bandwidth is in bytes a second, at least 1, and can't be "
                f"{self.bandwidth:g}. For 100 MB/s, write 1e8."
            )
        outer = self.between_nodes
        if outer is not None and (not isinstance(outer, Link) or outer.between_nodes):
            raise TypeError(f"between_nodes must be a Link(latency, bandwidth), not {outer!r}.")

    def __str__(self) -> str:
        if self.between_nodes:
            return (
                f"emulated links of {_figures(self)} within a node, and "
                f"{_figures(self.between_nodes)} between nodes"
            )
        return f"an emulated link of {_figures(self)}"


def _figures(link: Link) -> str:
    units = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1))
    unit, size = next((unit, size) for unit, size in units if link.bandwidth >= size)
    return f"{1000 * link.latency:.4g} ms and {link.bandwidth / size:.4g} {unit}/s"


def from_options(link: str | None, between_nodes: str | None) -> Link | None:
    """The link that `--link` and `--between-nodes` describe, each as LATENCY,BANDWIDTH."""
    if link is None:
        if between_nodes is not None:
            raise ValueError("--between-nodes needs --link too, for the ranks within a node.")
        return None
    outer = None if between_nodes is None else Link(*_two_numbers("--between-nodes", between_nodes))
    return Link(*_two_numbers("--link", link), between_nodes=outer)


def _two_numbers(option: str, text: str) -> tuple[float, float]:
    try:
        latency, bandwidth = map(float, text.split(","))
    except ValueError:
        raise ValueError(
            f"{option} takes LATENCY,BANDWIDTH in seconds and in bytes a second, such as 1e-4,1e8 "
            f"for 0.1 ms and 100 MB/s. It got {text!r}."
        ) from None
    return latency, bandwidth
