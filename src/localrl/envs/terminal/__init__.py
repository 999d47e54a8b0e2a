"""Terminal tasks in a sandbox or a container, with tests that run afterwards and a monitor."""
