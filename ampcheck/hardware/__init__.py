"""Profiles, modes, detection, and what each GPU supports. No torch at import."""
