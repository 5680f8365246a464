"""Self-contained pages. They hold no script, and the templates escape all that goes into them."""

from trainwire._run.view.page.render import network_page, run_page

__all__ = ["network_page", "run_page"]
