"""Exits with 0 if the light install serves a port, which is given as its name and its command, one of them empty."""

import sys

from steering import SteeringError
from steering.ports import load_port, start_port
from steering.ports.protocol import SIGNATURES


def light_serves(name: str, command: str) -> bool:
    try:
        port = start_port(command) if command else load_port(name)
    except SteeringError as error:  # `verify` will report it, and more packages can only help with an import.
        return not isinstance(error.__context__, ImportError)
    port.close()
    return all(each in SIGNATURES and "model" not in SIGNATURES[each].positional for each in port.functions)


if __name__ == "__main__":
    sys.exit(0 if light_serves(*sys.argv[1:]) else 1)
