"""The site: its settings, its draws, and the ways in which it runs."""
