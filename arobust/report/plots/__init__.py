"""The figures of a report, as images to embed in a page."""
