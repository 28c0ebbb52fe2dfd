"""Hooks into torch, on any device."""
