"""A report inside a notebook."""

from html import escape


def as_iframe(page: str) -> str:
    """Wrap a page in an iframe, which isolates its styles and scripts from the notebook's."""
    style = "width:100%;height:720px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(page)}"></iframe>'


class Text(str):
    """A report that a notebook or a prompt shows as it is, and not in quotes on one line."""

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)  # a checkpoint that holds one must load without this package
