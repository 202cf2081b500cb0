from importlib import import_module

import pytest

from steering import SteeringError


def installed(name):
    """An engine that is installed and does not work is a failure."""
    try:
        return import_module(f"steering.engines.{name}")
    except SteeringError as error:
        if "is not installed" in str(error):
            pytest.skip(str(error))
        raise


@pytest.fixture(scope="session")
def llama_cpp():
    return installed("llama_cpp")


@pytest.fixture(scope="session")
def mlx():
    return installed("mlx")


@pytest.fixture(scope="session", params=["llama_cpp", "mlx"])
def engine_name(request):
    installed(request.param)
    return request.param
