"""Rendering the templates of the HTML pages. Every value is escaped."""

import secrets
from pathlib import Path

import jinja2

from hdc_venice.report.overwriting import require_replaceable
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import open_atomic

# For each template, a pattern that identifies a page that was rendered from it.
_PAGE_PATTERNS = {"report.html": "<title>hdc_venice: ", "dataset.html": "<h2>By category</h2>"}
_REPORT_PACKAGE = "hdc_venice.report"
_NONCE_BYTES = 12  # The Content-Security-Policy allows only scripts that carry this random nonce.


def render_template(template_name: str, package: str = _REPORT_PACKAGE, **context: object) -> bytes:
    """Render a file in the `templates` directory of `package`. It may extend our base.html."""
    loaders = [jinja2.PackageLoader(package), jinja2.PackageLoader(_REPORT_PACKAGE)]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template = environment.get_template(template_name)
    return template.render(context, nonce=secrets.token_hex(_NONCE_BYTES)).encode(errors="replace")


def require_replaceable_page(output_path: Path, template_name: str) -> None:
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output_path}: the output's name must end in .html")
    require_replaceable(output_path, _PAGE_PATTERNS[template_name])


def write_page(output_path: Path, template_name: str, **context: object) -> None:
    require_replaceable_page(output_path, template_name)
    with open_atomic(output_path) as file:
        file.write(render_template(template_name, _REPORT_PACKAGE, **context))
