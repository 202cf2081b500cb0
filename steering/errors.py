import re


class SteeringError(ValueError):
    """A user's mistake. The message is one line: the cause, then the fix."""


class NoRecords(SteeringError):
    """A file is well formed, and lists nothing."""


class NotFinite(SteeringError):
    """The model's logits overflowed, as they may under steering that is too strong."""


class SteeringWarning(UserWarning):
    """The result stands, but is unlikely to be what the user wanted."""


def needs_full_install(error: BaseException) -> str:
    """What to say if the error is that of a library which the light install leaves out."""
    from importlib.metadata import requires

    name = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    package = {"sklearn": "scikit-learn"}.get(name, name.replace("_", "-"))
    if package not in {
        re.split(r"[^\w-]", each)[0] for each in requires("steering-suite") or () if "extra" not in each
    }:
        return ""
    return f"this needs {package}, which the light install leaves out; run `pip install .` in the suite's folder"
