"""A page inside a notebook."""

from html import escape


def in_a_frame(page: str) -> str:
    """There, the page's styles and scripts keep away from the notebook's."""
    style = "width:100%;height:720px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(page)}"></iframe>'
