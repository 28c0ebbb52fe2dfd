"""Hooks into torch that work on any device: patches, events, private APIs and source locations."""
