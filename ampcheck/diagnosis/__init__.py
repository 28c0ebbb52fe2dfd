"""From a failed run to the op, the module, the line and a tried fix."""
