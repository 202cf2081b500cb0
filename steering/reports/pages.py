"""Self-contained HTML pages. Templates extend `page.html`, and every value is escaped."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TEMPLATES = Path(__file__).parent / "templates"


def render_page(template: Path, *folders: Path, **values: Any) -> str:
    """`folders` hold more templates for it to use."""
    return _environment(template.parent, *folders).get_template(template.name).render(values)


@cache
def _environment(*folders: Path) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def figure_uri(figure: "Figure") -> str:
    """The `src` of an `<img>` that needs no other file."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=144, bbox_inches="tight")
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
