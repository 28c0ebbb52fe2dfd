"""Hooks into torch, on any device: patches, events, private names and source lines."""
