"""Generates matmul and attention for a device's matrix units, from the templates in `codegen_templates/triton/`."""
