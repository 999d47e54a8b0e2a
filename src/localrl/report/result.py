"""What `write_report` returns. It imports little, as `import localrl` brings it in."""

import html
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Report:
    """A page that has been written. As a cell's result, a notebook shows it."""

    path: Path
    problems: dict[str, list[str]]
    """By run, the titles of what the page says went wrong."""

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        # A frame's links start from the notebook's address, so without a base a link to a section would load that.
        page = self.path.read_text(encoding="utf-8").replace("<head>", '<head><base href="about:srcdoc">', 1)
        style = "width: 100%; height: 800px; border: 0"
        return f'<iframe title="localrl report" sandbox style="{style}" srcdoc="{html.escape(page)}"></iframe>'
