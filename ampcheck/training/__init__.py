"""Seeded runs on any device, each made once and shared."""
