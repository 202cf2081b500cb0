"""Snippets of release 0.1 name their model here, where later ones set `port.model`. Only `Check.replay` reads it."""

from types import SimpleNamespace

environment = SimpleNamespace(model=None)
