"""A static site of notebooks that needs no network and no kernel."""

from flowlib.export.build import ExportError, export_site

__all__ = ["ExportError", "export_site"]
