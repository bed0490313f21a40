"""The timeline as one self-contained HTML file."""
