"""The interface of all sources of error, their settings, their chip and their work."""
