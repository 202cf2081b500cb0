"""The port protocol: how the suite calls somebody's implementation, in this process or another."""

from .loading import load_port
from .process import start_port
from .protocol import Call, Port, PortDeclined, PortError, PortLost, PortRaised, PortStarved

__all__ = [
    "Call",
    "Port",
    "PortDeclined",
    "PortError",
    "PortLost",
    "PortRaised",
    "PortStarved",
    "load_port",
    "start_port",
]
