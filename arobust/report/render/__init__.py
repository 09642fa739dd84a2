"""Writes a report's tables and figures as HTML, Markdown, LaTeX, CSV and terminal output."""
