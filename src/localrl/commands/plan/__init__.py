"""The estimate of time in `localrl plan`. Its memory is in `memory_plan`."""
